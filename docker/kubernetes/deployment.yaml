apiVersion: apps/v1
kind: Deployment
metadata:
  name: sigmaserve
spec:
  # `replicas` is omitted because KEDA manages it: every `kubectl apply` would reset it.
  selector:
    matchLabels:
      app.kubernetes.io/name: sigmaserve
  strategy:
    type: RollingUpdate
    # An old pod releases its GPU before a new pod requests one.
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sigmaserve
    spec:
      # Service links would set SIGMASERVE_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Exceeds the preStop sleep, plus the drain timeout, plus 3 s to flush the last responses.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: sigmaserve
      containers:
        - name: sigmaserve
          image: sigmaserve
          env:
            - {name: SIGMASERVE_MODELS, value: google/ddpm-cifar10-32}
            - {name: SIGMASERVE_DRAIN_TIMEOUT, value: "25"}
            # Replicas cannot share a SQLite file. The postgresql component enables jobs.
            - {name: SIGMASERVE_JOB_STORE, value: none}
          envFrom:
            - secretRef:
                name: sigmaserve
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              memory: 8Gi
              nvidia.com/gpu: 1
          # Allows 30 minutes to download, load and warm up.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          # The server restarts its own workers, and the liveness check passes meanwhile.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            # A Service does not retry, so accept requests until every node has removed this endpoint.
            preStop:
              sleep:
                seconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: sigmaserve-data
        - name: tmp
          emptyDir: {}
