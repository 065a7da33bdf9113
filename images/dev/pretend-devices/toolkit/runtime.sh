#!/bin/sh
# runc, but a new container first gets the pretend GPUs that its NVIDIA_VISIBLE_DEVICES names.
previous=''
for argument; do
    case $previous in
    --log) log=$argument ;;
    --bundle) python3 -B -E -S "${0%/*}/injection.py" "$argument/config.json" "${log:-/dev/stderr}" || exit ;;
    esac
    previous=$argument
done
exec runc "$@"
