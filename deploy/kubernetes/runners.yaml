apiVersion: apps/v1
kind: Deployment
metadata: {name: agl-runners}
spec:
  replicas: 2
  selector:
    matchLabels: {app: agl-runners}
  template:
    metadata:
      labels: {app: agl-runners}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: runners
          image: agl-runner
          command: [agl, run, "sql_agent.py:solve", --server, "http://agl-server:4747", --max-runners, "4"]
          env:
            - name: AGL_TOKEN
              valueFrom: {secretKeyRef: {name: agl, key: token}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
