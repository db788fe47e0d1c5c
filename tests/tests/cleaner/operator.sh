# shellcheck shell=bash
# What the operator has on the host. Much of it looks like Kubernetes' own.
systemctl start docker
docker load -qi /opt/images/busybox.tar
docker run -d --name k8s_ledger -v ledger:/ledger lab.test/busybox:1 sh -c 'echo entry >>/ledger/file; sleep 2147483647'

for bridge in br-office lxcbr0 calibre flannel-lab; do ip link add $bridge type bridge; done
ip link add veth-office master br-office type veth peer veth-desk
ip address add 192.168.7.1/24 dev br-office
ip link set br-office up
ip route add 10.50.0.0/24 via 10.77.0.50
ip route add blackhole 10.60.0.0/24 table 90
ip rule add from 10.60.0.0/24 table 90
ip netns add office

for tool in $IPTABLES; do
  for table in filter nat mangle; do $tool -t $table -N OFFICE; done
  $tool -A OFFICE -i cni0 -m comment --comment 'not KUBE-SERVICES, nor flannel' -j DROP
  $tool -A INPUT -p tcp --dport 22 -j ACCEPT
done
iptables -A INPUT -s 10.42.0.0/16 -j ACCEPT
nft add table inet office
ipset create office hash:ip

mkdir -p '/data/my volume' /data/linked /var/lib/kubelet/seccomp /etc/cni/net.d /var/lib/calico/kept
for file in '/data/my volume/a file' /data/linked/file /var/lib/kubelet/seccomp/audit.json \
  /etc/cni/net.d/87-podman.txt /var/lib/calico/kept/file; do head -c 999 /dev/urandom >"$file"; done
mkdir -p /srv/share /var/lib/cni/share
head -c 999 /dev/urandom >/srv/share/file
mount --bind /srv/share /var/lib/cni/share
