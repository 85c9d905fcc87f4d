# Build from the repository's root: docker build -f deploy/Dockerfile --target server -t agl-server .
FROM python:3.12-slim AS server
COPY release /agl/release
COPY core /agl/core
COPY backends/store-postgres /agl/backends/store-postgres
COPY backends/store-mongo /agl/backends/store-mongo
RUN pip install --no-cache-dir "/agl/core[otlp]" /agl/backends/store-postgres /agl/backends/store-mongo
RUN useradd --create-home --uid 10001 agl
USER 10001
WORKDIR /home/agl
EXPOSE 4747 4317
CMD ["agl", "serve", "--host", "0.0.0.0", "--grpc-port", "4317"]

# A runner of the SQL example. For your own agent, change the adapter and the files.
FROM server AS runner
USER root
COPY adapters/langgraph /agl/adapters/langgraph
RUN pip install --no-cache-dir /agl/adapters/langgraph
COPY examples/sql /home/agl
USER 10001
CMD ["agl", "run", "sql_agent.py:solve", "--server", "http://agl-server:4747"]

# The same for KubeRay, whose health checks call wget.
FROM runner AS ray
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists
COPY backends/executor-ray /agl/backends/executor-ray
RUN pip install --no-cache-dir /agl/backends/executor-ray "ray[default]"
USER 10001
