# shellcheck shell=sh
# The preStop hook of a pod that serves requests: runs drain.sh, and then kill.sh.
#
#   sh -c PRESTOP DRAIN SERVICE SERVICE_PORT PATH ENGINE_PORT LIMIT [patient]
#
#   $0        the text of drain.sh
#   $1 to $5  the arguments of drain.sh
#   $6        for kill.sh: "patient" if the engine finishes its requests after SIGTERM
#
# It is in sh so that an image without bash still gets the kill.
# `-p` ignores BASH_ENV, which NVIDIA's images set.
bash -pc "$0" drain "$@"
status=$?
# prestop.py replaces the next line with the text of kill.sh.
# shellcheck source=/dev/null
. ./kill.sh
exit $status
