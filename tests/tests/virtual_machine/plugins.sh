# shellcheck shell=sh
# A pod runs this in its host's root. It makes the tunnels of Calico and flannel, and then is kube-proxy in IPVS mode.
export PATH=/usr/sbin:/usr/bin
modprobe -a ipip wireguard ip_vs ip_vs_rr
mkdir -p /var/lib/calico
ip link add wireguard.cali type wireguard
ip link add flannel-wg type wireguard
ip link add flannel.ipip type ipip local 10.77.0.21
ip link set tunl0 up
ip address add 10.245.21.0/32 dev tunl0
ip route add 10.245.11.0/24 via 10.77.0.11 dev tunl0 proto bird onlink
ip rule add priority 99 not fwmark 0x100000/0x100000 table 1
ip route add throw 10.245.21.0/24 table 1 proto 80
# kube-proxy itself deletes the operator's IPVS services, unless it is told their addresses.
exec /opt/kubernetes/bin/kube-proxy --kubeconfig=/root/admin.conf --conntrack-max-per-core=0 \
  --proxy-mode=ipvs --ipvs-exclude-cidrs=10.77.0.21/32
