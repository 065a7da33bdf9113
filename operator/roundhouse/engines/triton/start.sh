# shellcheck shell=sh
for version in "$0"/*/[0-9]*; do [ -d "$version" ] && exec tritonserver "$@"; done
echo "error: $0 is no Triton model repository: it has no folder NAME/VERSION, such as classifier/1." \
  "For a Transformers model, name it on the hub or set engine: vllm" >&2
exit 1
