global:
  scrape_interval: 15s
scrape_configs:
  - job_name: agl
    authorization: {credentials_file: /run/secrets/agl_token}
    static_configs:
      - targets: ["agl-server:4747"]
