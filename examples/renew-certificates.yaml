# Renews the certificates of each node that has one with less than 60 days left.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: certificates}
spec:
  needed: {certificatesExpireWithin: 1440h}
  steps:
    - renewCertificates: {}
