apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sigmaserve
spec:
  maxUnavailable: 1
  # A pod that cannot start must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: sigmaserve
