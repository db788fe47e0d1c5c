# shellcheck shell=bash
# What each network plugin leaves. A bridge takes the place of the kinds of link that some kernels lack.
vxlan=0
for link in flannel.1 flannel-v6.1 vxlan.calico vxlan-v6.calico cilium_vxlan; do
  ip link add $link type vxlan id $((vxlan += 1)) dstport 8472
done
ip link add vxlan-6784 type vxlan id 99 dstport 6784
for link in weave kube-bridge kube-dummy-if kube-ipvs0 nodelocaldns flannel-wg; do ip link add $link type bridge; done
ip link add cilium_host type veth peer cilium_net
ip link add cali0123456789a type veth peer lxc0123456789ab
ip link add vethwe-bridge master weave type veth peer vethwe-datapath
ip link add veth1f2e3d4c master kube-bridge type veth peer eth9
ip address add 169.254.20.10/32 dev nodelocaldns
ip netns add cni-0f1e2d3c

mkdir -p /run/{flannel,calico/cgroup,cilium/cgroupv2} /var/lib/{weave,cilium,kube-router} /var/log/calico
mount -t tmpfs none /run/calico/cgroup
mount -t tmpfs none /run/cilium/cgroupv2
echo FLANNEL_NETWORK=10.42.0.0/16 >/run/flannel/subnet.env
touch /var/lib/calico/nodename /etc/cni/net.d/{20-canal.conflist,10-flannel.conflist.cilium_bak}
ip route add 10.42.3.0/24 via 10.77.0.23
ip route add blackhole 192.168.9.0/26 proto 80
ip route add 192.168.8.0/26 via 10.77.0.24 proto bird
echo '{"name": "kubernetes", "type": "bridge", "bridge": "kube-bridge", "ipam": {"subnet": "10.43.0.0/24"}}' >/etc/cni/net.d/20-kuberouter.conf
touch /etc/cni/net.d/{calico-kubeconfig,whereabouts.d/whereabouts.kubeconfig}
ip link set kube-bridge up
ip route add 10.77.0.25 dev kube-bridge table 77
ip rule add priority 9 from 10.43.0.0/24 table 77
ip route add local default dev lo table 2004
ip rule add priority 9 fwmark 0x200/0xf00 table 2004
ip rule add priority 9 fwmark 0xd00/0xf00 table 200
ip route add local 10.44.0.0/24 dev lo table 200

for set in KUBE-SRC-ABC KUBE-6-CLUSTER-IP cali40all-ipam-pools weave-local-pods kube-router-pod-subnets; do ipset create $set hash:net; done
for tool in $IPTABLES; do
  for chain in KUBE-SERVICES KUBE-ROUTER-INPUT FLANNEL-FWD cali-FORWARD CILIUM_FORWARD OLD_CILIUM_INPUT WEAVE-NPC; do
    for table in filter nat; do
      $tool -t $table -N $chain
      $tool -t $table -A $chain -j ACCEPT
      $tool -t $table -A OUTPUT -m comment --comment 'a "quoted" comment' -j $chain
    done
  done
  $tool -A KUBE-SERVICES -j KUBE-ROUTER-INPUT
  $tool -A FORWARD -m comment --comment cali:S93hcgKJrXEqnTfs -j ACCEPT
  $tool -A FORWARD -i weave -j ACCEPT
done
for comment in 'KUBE-ROUTER rule' rule; do
  iptables -A OUTPUT -m comment --comment "$comment to explicitly ACCEPT traffic that comply to network policies" -j ACCEPT
done
iptables -t nat -A POSTROUTING -s 10.42.0.0/16 -d 10.42.0.0/16 -j RETURN
iptables -t nat -A POSTROUTING -s 10.42.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
iptables -t nat -A POSTROUTING ! -s 10.42.0.0/16 -d 10.42.1.0/24 -j RETURN
iptables -t nat -A POSTROUTING ! -s 10.42.0.0/16 -d 10.42.0.0/16 -j MASQUERADE
for side in -s -d; do iptables -A FORWARD $side 10.42.0.0/16 -j ACCEPT; done
iptables -A INPUT -d 169.254.20.10/32 -p udp --dport 53 -j ACCEPT
for table in 'ip kube-proxy' 'ip6 kube-proxy' 'ip flannel-ipv4' 'ip calico'; do nft add table "$table"; done

volumes='/var/lib/kubelet/pods/1/volumes/kubernetes.io~local-volume'
mkdir -p "$volumes/my volume"
mount --bind '/data/my volume' "$volumes/my volume"
ln -s /data/linked "$volumes/link"
ln -s /data/linked /var/lib/weave/link
docker run -d --name k8s_web --label io.kubernetes.pod.name=web -v /scratch lab.test/busybox:1 sleep 2147483647
