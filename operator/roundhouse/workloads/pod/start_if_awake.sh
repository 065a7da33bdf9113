# shellcheck shell=sh
# Runs its arguments, the engine's command, only if the pod is awake.
#
# The kubelet restarts an engine that crashed on standby, while another model may hold the device. It reads
# the pod's label into ROUNDHOUSE_ENGINE_STATE again for each start. The operator then deletes the pod.
if [ "$ROUNDHOUSE_ENGINE_STATE" != awake ]; then
    echo "error: the engine ended while its pod was $ROUNDHOUSE_ENGINE_STATE, so it is not started again" >&2
    exit 1
fi
exec "$@"
