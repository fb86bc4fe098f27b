apiVersion: v1
kind: Namespace
metadata:
  name: sigmaserve
  labels:
    pod-security.kubernetes.io/enforce: restricted
