apiVersion: v1
kind: Service
metadata:
  name: sigmaserve
spec:
  selector:
    app.kubernetes.io/name: sigmaserve
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
