# Shared, so that a new replica downloads nothing and all replicas have the same weights.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sigmaserve-data
spec:
  # Set storageClassName if the default class does not support ReadWriteMany.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
