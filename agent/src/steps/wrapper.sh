# shellcheck shell=sh
# wrapper DIRECTORY SECONDS UNIT [PLACE...]: runs one step, at most once, and leaves its exit status in a file.
# A success is recorded only once the file systems of those places have its writes.
# The agent puts the definition of `limit_output` before this text.
directory=$1 seconds=$2 unit=$3
shift 3
exec </dev/null >>"$directory/output" 2>&1

mkdir "$directory/started" || exit 0
sync "$directory"
read -r began _ </proc/uptime
limit_output "$directory/pipe" timeout -k 10 "$seconds" sh "$directory/invocation"
status=$?
read -r ended _ </proc/uptime
case $status in
  124 | 137) [ $((${ended%.*} - ${began%.*})) -lt "$seconds" ] || status='timeout' ;;
esac
# 74 is for an I/O error. From `needed`, 1 would mean that the host needs nothing.
[ "$status" != 0 ] || [ $# = 0 ] || timeout -k 10 600 sync -f "$@" || status=74

rm -f "$directory/invocation" "$directory/script" "$directory/call"
echo "$status" >"$directory/status.new"
sync "$directory/status.new"
mv "$directory/status.new" "$directory/status"
sync "$directory"
# What it started in the background must not go on changing the host.
[ "$status" != timeout ] || systemctl kill --signal=KILL "$unit"
