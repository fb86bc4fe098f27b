apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sigmaserve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sigmaserve
  # Sets job="sigmaserve", which the alert rules select.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        type: Bearer
        credentials:
          name: sigmaserve
          key: SIGMASERVE_API_KEY
