# shellcheck shell=sh
# limit_output PIPE COMMAND...: runs the command, and passes its output on to the standard output, which is a file.
# Once that file has just over 8 MiB, only the last 64 KiB are added. No write of the command's ever fails.
limit_output() {
  pipe=$1
  shift
  rm -f "$pipe"
  mkfifo -m 600 "$pipe" || return
  {
    # Unlike `head`, `cat` holds nothing back. The limit is in blocks of 512 bytes.
    (trap '' XFSZ && ulimit -f 16385 && exec cat) || exec tail -c 65536
  } <"$pipe" 2>/dev/null &
  copier=$!
  "$@" >"$pipe" 2>&1
  code=$?
  rm -f "$pipe"
  # The copier ends at once, unless the command has left a daemon that keeps the pipe open.
  tries=100
  while kill -0 "$copier" 2>/dev/null && [ $((tries -= 1)) -gt 0 ]; do sleep 0.01; done
  return "$code"
}
