# Power and repair over IPMI. First: noderoll credential set bmc --path /etc/noderoll/bmc.yaml
# A Cluster is applied whole, so add these to the settings that yours has.
apiVersion: noderoll/v1
kind: Cluster
metadata: {name: default}
spec:
  power:
    agent: fence_ipmilan
    credential: bmc
    parameters: {lanplus: "1"}
    hosts:
      w1: {ip: 10.0.1.21}
      w2: {ip: 10.0.1.22}
  repair: {after: 5m}
