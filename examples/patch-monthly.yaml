# Patches every worker on the second Saturday night of each month, and reboots those that ask for it.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: patch-monthly}
spec:
  schedule: {cron: "0 22 * * Sat#2", timeZone: Europe/Berlin}
  windows:
    - {days: [Sat], start: "22:00", end: "04:00", except: [2027-12-10..2028-01-03]}
  nodes: {selector: "!node-role.kubernetes.io/control-plane"}
  steps:
    - packages: {}
    - reboot: IfRequired
