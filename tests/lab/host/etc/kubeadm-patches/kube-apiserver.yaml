spec: {containers: [{name: kube-apiserver, livenessProbe: null, startupProbe: null}]}
