spec: {containers: [{name: etcd, livenessProbe: null, startupProbe: null}]}
