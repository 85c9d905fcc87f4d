apiVersion: 1
providers:
  - name: agl
    options: {path: /etc/grafana/dashboards}
