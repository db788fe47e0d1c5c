#!/bin/sh
# A stand-in for Rancher's install script. Like the real one, it keeps a cattle-id that it finds, and ends before
# Kubernetes has started.
set -eu
name=$(hostname -s) address='' internal='' role=''
while [ $# -gt 0 ]; do
  case $1 in
    --worker) role=true; shift; continue ;;
    --server) CATTLE_SERVER=$2 ;;
    --token) CATTLE_TOKEN=$2 ;;
    --ca-checksum) CATTLE_CA_CHECKSUM=$2 ;;
    --node-name) name=$2 ;;
    --address) address=$2 ;;
    --internal-address) internal=$2 ;;
    --label) ;;
    *) echo "[FATAL] unknown argument $1" >&2; exit 1 ;;
  esac
  shift 2
done
[ -n "$role" ] || [ "${CATTLE_ROLE_NONE:-}" = true ] || { echo "[FATAL] no role is given" >&2; exit 1; }

mkdir -p /etc/rancher/agent /var/lib/rancher/agent
cd /var/lib/rancher/agent
[ -e /etc/rancher/agent/cattle-id ] || cp /proc/sys/kernel/random/uuid /etc/rancher/agent/cattle-id
curl -fsSk "$CATTLE_SERVER/cacerts" -o ca.pem
echo "$CATTLE_CA_CHECKSUM  ca.pem" | sha256sum --check --quiet
curl -fsS --cacert ca.pem "$CATTLE_SERVER/assets/rancher-system-agent" | install /dev/stdin /usr/local/bin/rancher-system-agent
cat >headers <<END
Authorization: Bearer $CATTLE_TOKEN
X-Cattle-Id: $(cat /etc/rancher/agent/cattle-id)
X-Cattle-Node-Name: $name
X-Cattle-Role-Worker: $role
X-Cattle-Address: $address
X-Cattle-Internal-Address: $internal
END
cat >/etc/systemd/system/rancher-system-agent.service <<END
[Service]
ExecStart=/usr/local/bin/rancher-system-agent $CATTLE_SERVER
Restart=always

[Install]
WantedBy=multi-user.target
END
systemctl daemon-reload
systemctl -q enable rancher-system-agent
systemctl restart rancher-system-agent
