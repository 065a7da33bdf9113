# shellcheck shell=sh
# Kills every process of this container, 1.5 seconds from now. NEVER RUN IT OUTSIDE A CONTAINER.
#
# This is the end of both preStop hooks: prestop.sh for a head, and ../multinode/hold.sh for a worker. Its
# text is pasted into the hook, so it reads the hook's arguments:
#
#   $4  the engine's port. Read only if $6 is set.
#   $6  if set, the kill also waits until that port has no established connection. A worker's hook has only
#       two arguments, so it never waits.
#
# It runs in the background and outlives the hook, because the kubelet sends SIGTERM only when the hook ends.
{
    sleep 1.5
    while [ "$6" ] && grep -qsE "$(printf ':%04X [^ ]+ 01 ' "$4")" /proc/net/tcp /proc/net/tcp6; do sleep .2; done
    # The mount namespace tells this container's processes from a sidecar's and the node's.
    cd /proc && for pid in [0-9]*; do
        [ ! "$pid" -ef self ] && [ "$pid/ns/mnt" -ef self/ns/mnt ] && kill -9 "$pid"
    done
} >/dev/null 2>&1 &
