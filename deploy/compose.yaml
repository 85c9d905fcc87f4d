# export AGL_TOKEN=$(openssl rand -hex 32) POSTGRES_PASSWORD=... GRAFANA_PASSWORD=...
# docker compose -f deploy/compose.yaml up --build
name: agl

services:
  agl-server:
    build: {context: .., dockerfile: deploy/Dockerfile, target: server}
    command: agl serve --host 0.0.0.0 --grpc-port 4317 --store postgresql://agl@postgres/agl
    environment:
      AGL_TOKEN: ${AGL_TOKEN:?set AGL_TOKEN}
      AGL_STORE_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    ports: ["127.0.0.1:4747:4747", "127.0.0.1:4317:4317"]
    depends_on:
      postgres: {condition: service_healthy}
    restart: unless-stopped

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: agl
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: pg_isready -h 127.0.0.1 -U agl
      interval: 5s
      retries: 20
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro", "prometheus:/prometheus"]
    secrets: [agl_token]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/agl.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/agl.yaml:ro
      - ./grafana/agl.json:/etc/grafana/dashboards/agl.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

secrets:
  agl_token: {environment: AGL_TOKEN}

volumes:
  postgres:
  prometheus:
