# shellcheck shell=bash
# Usage: bash -c SCRIPT ADDRESS PORT PATH
# Prints "connected" once the connection is open, and then the HTTP status of a GET. The status is needed
# because a service mesh's sidecar accepts every connection, even one that it goes on to refuse.
exec <>"/dev/tcp/$0/$1" &&
  echo connected &&
  printf "GET %s HTTP/1.0\r\nHost: engine\r\n\r\n" "$2" >&0 &&
  read -r _ code _ &&
  echo "$code"
