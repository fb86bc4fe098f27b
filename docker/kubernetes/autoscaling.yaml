apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: sigmaserve
spec:
  scaleTargetRef:
    name: sigmaserve
  # A rollout removes one replica at a time, and at zero replicas no queue metrics are exported.
  minReplicaCount: 2
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Rate-limited, because the queue keeps growing while a new replica loads and empties once capacity suffices.
        scaleUp:
          policies:
            - {type: Pods, value: 2, periodSeconds: 120}
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  # Thresholds are per replica, and well below the limits that cause a 429.
  # Missing data leaves the replica count unchanged: a failed scrape must not look like an idle server.
  triggers:
    - name: waiting-work
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(sigmaserve_waiting_work_seconds{namespace="sigmaserve"}[1m]))
        threshold: "10"
        ignoreNullValues: "false"
    # A fast model reaches --max-queue before it has 10 s of queued work.
    - name: waiting-images
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(sigmaserve_queue_depth{namespace="sigmaserve"}[1m]))
        threshold: "256"
        ignoreNullValues: "false"
