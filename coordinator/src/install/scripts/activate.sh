# shellcheck shell=sh
# PROGRAM NEW UNIT RESTART: puts NEW, unless that is empty, in PROGRAM's place, and has systemd run it.
# It prints a word for each change.
program=$1 new=$2 text=$3 restart=$4
service=noderoll-agent.service file=/etc/systemd/system/noderoll-agent.service old=${1%/*}/.noderoll-agent.old
show() { systemctl show --value --property="$1" $service; }

# A unit that a package or a person has written stays. Ours is known by its first line.
if [ "$(show LoadState)" = not-found ] || [ "$(head -n 1 $file 2>/dev/null)" = "$(echo "$text" | head -n 1)" ]; then
  if [ "$(cat $file 2>/dev/null)" != "$text" ]; then
    printf '%s\n' "$text" >$file.new
    chmod 644 $file.new
    sync $file.new
    mv $file.new $file
    restart=yes
  fi
fi
[ "$restart" = no ] && [ "$(show NeedDaemonReload)" = no ] || systemctl daemon-reload
rm -f "$old"
if [ -n "$new" ]; then
  [ ! -e "$program" ] || ln -P "$program" "$old"
  mv "$new" "$program"
fi
mkdir -p /etc/noderoll/hooks
if ! systemctl --quiet is-enabled $service; then
  systemctl --quiet enable $service
  echo enabled
fi
sync "${program%/*}" ${file%/*}

running=$(stat -Lc %d:%i "/proc/$(show MainPID)/exe" 2>/dev/null || true)
if [ "$restart" = yes ] || [ "$running" != "$(stat -Lc %d:%i "$program")" ]; then
  # Hooks outlive a restart of the agent, so this may come in the middle of a rollout.
  if ! timeout 120 systemctl restart $service 2>/dev/null; then
    echo "the agent does not start: $(journalctl --quiet --unit $service --lines 5 --output cat)" >&2
    if [ -e "$old" ]; then
      mv "$old" "$program"
      systemctl restart --no-block $service
      echo "The one that it had is back in place." >&2
    fi
    exit 1
  fi
  echo restarted
fi
rm -f "$old"
