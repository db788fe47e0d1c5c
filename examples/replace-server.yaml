# Swaps the server cp1 for the enrolled host cp4, which joins before cp1 leaves: three voters, four, three.
# If cp1 is dead, power it off for good and add `confirmedOff: [cp1]`. It is then removed first.
apiVersion: noderoll/v1
kind: Rollout
metadata: {name: replace-server}
spec:
  method: Replace
  overrides:
    cp1: {replacement: cp4}
