# Enables jobs, in an existing PostgreSQL database. Add its URL to ../secret.env:
#   SIGMASERVE_JOB_STORE=postgresql://USER:PASSWORD@HOST/DATABASE
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: sigmaserve
      spec:
        template:
          spec:
            containers:
              - name: sigmaserve
                env:
                  # A pod does not start without this key, so it cannot fall back to SQLite on the shared volume.
                  - name: SIGMASERVE_JOB_STORE
                    value: null
                    valueFrom:
                      secretKeyRef: {name: sigmaserve, key: SIGMASERVE_JOB_STORE}
  # Every replica reports the same count of waiting jobs, hence max.
  - target: {kind: ScaledObject, name: sigmaserve}
    patch: |
      - op: add
        path: /spec/triggers/-
        value:
          name: waiting-jobs
          type: prometheus
          metricType: AverageValue
          metadata:
            serverAddress: copied from the first trigger
            query: max(avg_over_time(sigmaserve_waiting_jobs{namespace="sigmaserve"}[1m]))
            threshold: "16"
            ignoreNullValues: "false"
      - op: copy
        from: /spec/triggers/0/metadata/serverAddress
        path: /spec/triggers/2/metadata/serverAddress
