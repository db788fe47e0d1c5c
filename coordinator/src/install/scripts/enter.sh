# shellcheck shell=sh
# SCRIPT NAME ARGUMENT...: runs a script in the host's namespaces. Only this one runs in the image.
root=/proc/1/root path=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
set -- "$root" /usr/bin/env -i "PATH=$path" LC_ALL=C nsenter --target 1 --mount --uts --net sh -euc "$@"
PATH=$PATH:$path
if command -v chroot >/dev/null; then
  exec chroot "$@"
fi
# The image has a shell and no more, so the host's chroot is run by the host's own loader.
for loader in "$root"/usr/lib/*-linux-gnu*/ld-linux*.so* "$root"/usr/lib64/ld-*.so*; do
  for chroot in "$root"/usr/bin/chroot "$root"/usr/sbin/chroot; do
    if "$loader" --library-path "${loader%/*}" "$chroot" --version >/dev/null 2>&1; then
      exec "$loader" --library-path "${loader%/*}" "$chroot" "$@"
    fi
  done
done
echo "neither the image nor the host has a chroot that runs; pass --image with busybox, or another that has one" >&2
exit 1
