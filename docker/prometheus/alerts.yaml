groups:
  - name: sigmaserve
    rules:
      - alert: SigmaserveDown
        expr: absent(sigmaserve_workers_ready > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica has a healthy worker, or none can be scraped.

      - alert: SigmaserveReplicaUnreachable
        expr: up{job="sigmaserve"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or Prometheus sends it the wrong API key."

      - alert: SigmaserveReplicaUnready
        expr: sigmaserve_workers_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still loading, or cannot start a worker."

      - alert: SigmaserveWorkerRestarting
        expr: increase(sigmaserve_worker_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} restarts repeatedly. The log gives the cause."

      - alert: SigmaserveRequestsFailing
        expr: |
          sum(rate(sigmaserve_requests_total{route="/generate", status="500"}[5m]))
            / sum(rate(sigmaserve_requests_total{route="/generate"}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with status 500. The log's error field gives the cause."

      - alert: SigmaserveOverloaded
        expr: |
          sum(rate(sigmaserve_requests_total{route="/generate", status="429"}[5m]))
            / sum(rate(sigmaserve_requests_total{route="/generate"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are rejected with status 429. Add replicas."

      - alert: SigmaserveBacklog
        expr: sigmaserve_waiting_work_seconds / (sigmaserve_workers_ready > 0) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Each worker of {{ $labels.instance }} has {{ $value | humanizeDuration }} of queued work."
