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
for table in 77 200 2004; do
  ip rule add priority 9 from 192.168.9.0/24 table $table
  ip route add default via 10.77.0.50 metric 50 table $table
done

for tool in $IPTABLES; do
  for table in filter nat mangle; do $tool -t $table -N OFFICE; done
  $tool -A OFFICE -i cni0 -m comment --comment 'not KUBE-SERVICES, nor flannel' -j DROP
  $tool -A INPUT -p tcp --dport 22 -j ACCEPT
  for chain in KUBE-ALLOW-ADMINS CILIUM_OPS FLANNEL-PEERS WEAVERS CNI-ADMIN; do
    $tool -N $chain
    $tool -A INPUT -p tcp --dport 6443 -j $chain
  done
  $tool -A INPUT -p udp --dport 8472 -m comment --comment 'flanneld vxlan (added by ops)' -j ACCEPT
done
iptables -A INPUT -s 10.42.0.0/16 -j ACCEPT
nft add table inet office
ipset create office hash:ip
ipset create KUBE-ADMINS hash:ip

mkdir -p '/data/my volume' /data/linked /var/lib/kubelet/seccomp /etc/cni/net.d /var/lib/calico/kept
for file in '/data/my volume/a file' /data/linked/file /var/lib/kubelet/seccomp/audit.json \
  /etc/cni/net.d/87-podman.txt /var/lib/calico/kept/file; do head -c 999 /dev/urandom >"$file"; done
mkdir -p /var/lib/kubelet/{backup_state,pki} /etc/cni/net.d/whereabouts.d
for file in /var/lib/kubelet/{backup_state/x,pki/corp-serving.key} /etc/cni/net.d/whereabouts.d/own.conf; do
  head -c 999 /dev/urandom >"$file"
done
openssl req -x509 -newkey ed25519 -nodes -subj /CN=corp -keyout /var/lib/kubelet/pki/kubelet.key -out /var/lib/kubelet/pki/kubelet.crt
echo '{"cniVersion": "0.4.0", "name": "storage", "type": "macvlan"}' >/etc/cni/net.d/90-storage.conf
ln -s /data/linked /var/lib/dockershim

# The real plugins set a container's network up as they do for podman 3.
ip netns add cni-podman
systemd-run -qu libpod-1 nsenter --net=/run/netns/cni-podman sleep infinity
plugin() { CNI_COMMAND=ADD CNI_CONTAINERID=1 CNI_NETNS=/run/netns/cni-podman CNI_IFNAME=eth0 CNI_PATH=/usr/lib/cni "/usr/lib/cni/$1"; }
network='"cniVersion": "0.4.0", "name": "podman"'
result=$(plugin bridge <<<"{$network,"'"type": "bridge", "bridge": "cni-podman0", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}')
plugin portmap <<<"{$network, \"prevResult\": $result,"'"type": "portmap", "runtimeConfig": {"portMappings": [{"hostPort": 81, "containerPort": 80, "protocol": "tcp"}]}}'

mkdir -p /srv/share /var/lib/cni/share
head -c 999 /dev/urandom >/srv/share/file
mount --bind /srv/share /var/lib/cni/share
