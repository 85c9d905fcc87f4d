# Runners as Ray actors, in place of runners.yaml. Needs the KubeRay operator.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: agl-runners}
spec:
  entrypoint: agl run sql_agent.py:solve --server http://agl-server:4747 --max-runners 32 --set executor=ray
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: agl-ray
              env:
                - name: AGL_TOKEN
                  valueFrom: {secretKeyRef: {name: agl, key: token}}
              resources:
                limits: {cpu: "1", memory: 4Gi}
    workerGroupSpecs:
      - groupName: runners
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: agl-ray
                resources:
                  limits: {cpu: "2", memory: 8Gi}
