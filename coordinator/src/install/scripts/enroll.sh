# shellcheck shell=sh
# PROGRAM ARGUMENT...: enrols the host with the token on the first line of the standard input.
head -n 1 | "$@" --token-file /dev/stdin
