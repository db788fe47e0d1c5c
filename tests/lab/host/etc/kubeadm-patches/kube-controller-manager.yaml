spec: {containers: [{name: kube-controller-manager, livenessProbe: null, startupProbe: null}]}
