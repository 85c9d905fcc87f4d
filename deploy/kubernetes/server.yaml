# kubectl create secret generic agl --from-literal=token=... \
#   --from-literal=store=postgresql://agl@HOST/agl --from-literal=store-password=...
apiVersion: apps/v1
kind: Deployment
metadata: {name: agl-server}
spec:
  # One at a time: a run's calls must reach the server that its trainer dialled.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: agl-server}
  template:
    metadata:
      labels: {app: agl-server}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: server
          image: agl-server
          command: [agl, serve, --host, 0.0.0.0, --grpc-port, "4317", --store, $(STORE)]
          env:
            - name: AGL_TOKEN
              valueFrom: {secretKeyRef: {name: agl, key: token}}
            - name: STORE
              valueFrom: {secretKeyRef: {name: agl, key: store}}
            - name: AGL_STORE_PASSWORD
              valueFrom: {secretKeyRef: {name: agl, key: store-password}}
          ports:
            - {name: http, containerPort: 4747}
            - {name: otlp-grpc, containerPort: 4317}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: "1", memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata: {name: agl-server}
spec:
  selector: {app: agl-server}
  ports:
    - {name: http, port: 4747}
    - {name: otlp-grpc, port: 4317}
