# shellcheck shell=sh
# FILE SIZE SHA256: takes a program from the standard input, and prints its version.
file=$1 size=$2 sha256=$3
trap 'rm -f "$file"' EXIT
# The input is read to its end even if it cannot be kept, or the sender would not hear why.
head -c "$size" | { { mkdir -p "${file%/*}" && cat >"$file"; } || { cat >/dev/null && false; }; }
if [ "$(sha256sum <"$file")" != "$sha256  -" ]; then
  echo "the agent arrived damaged; install again" >&2
  exit 1
fi
chmod 755 "$file"
sync "$file"
if ! said=$("$file" --version 2>&1); then
  echo "the agent does not run on this $(uname -m) host: $said" >&2
  exit 1
fi
echo "$said"
trap - EXIT
