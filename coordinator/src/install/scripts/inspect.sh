# shellcheck shell=sh
# Prints what the host has of the agent, as lines of KEY=VALUE. It changes nothing.
if [ ! -d /run/systemd/system ]; then
  echo "it does not run systemd, which the agent needs" >&2
  exit 1
fi
show() { systemctl show --value --property="$1" noderoll-agent.service; }
if [ "$(show LoadState)" = masked ]; then
  echo "noderoll-agent.service is masked there; run 'systemctl unmask noderoll-agent' first" >&2
  exit 1
fi
program=$(show ExecStart | sed -n 's/^{ path=\([^ ]*\) .*/\1/p')
if [ -n "$program" ] && [ "${program##*/}" != noderoll-agent ]; then
  echo "its noderoll-agent.service starts $program, so the agent's own file is unknown; have it start the agent itself" >&2
  exit 1
fi
# Some systems have a read-only /usr.
for directory in /usr/bin /usr/local/bin /opt/bin; do
  if [ -z "$program" ] && { [ -w $directory ] || { [ ! -e $directory ] && [ -w ${directory%/*} ]; }; }; then
    program=$directory/noderoll-agent
  fi
done
if [ -z "$program" ]; then
  echo "none of /usr/bin, /usr/local/bin and /opt/bin can be written there" >&2
  exit 1
fi
echo "program=$program"
echo "state=$(show ExecStart | sed -n 's/.* --state-dir[ =]\([^ ]*\) .*/\1/p')"
if [ -e "$program" ]; then
  echo "sha256=$(sha256sum <"$program" | cut -d ' ' -f 1)"
  echo "version=$("$program" --version 2>/dev/null)"
  if dpkg-query --search "$program" >/dev/null 2>&1 || rpm --query --file "$program" >/dev/null 2>&1; then
    echo packaged=yes
  fi
fi
