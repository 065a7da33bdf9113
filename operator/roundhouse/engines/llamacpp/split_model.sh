# shellcheck shell=sh
exec /app/llama-server --model "@FOLDER@/$(readlink @LINK@)" "$@"
