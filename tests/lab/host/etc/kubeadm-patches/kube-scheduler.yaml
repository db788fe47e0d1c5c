spec: {containers: [{name: kube-scheduler, livenessProbe: null, startupProbe: null}]}
