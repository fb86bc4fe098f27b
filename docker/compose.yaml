# With SIGMASERVE_API_KEY set:
#   docker compose -f docker/compose.yaml --profile cpu up
#   docker compose -f docker/compose.yaml --profile gpu up
# Jobs are stored in the data volume. compose.postgresql.yaml moves them to PostgreSQL.
name: sigmaserve

x-server: &server
  environment:
    SIGMASERVE_API_KEY: ${SIGMASERVE_API_KEY:?the port is public, so an API key is required}
    # Passed through from the host environment if set.
    SIGMASERVE_MODELS:
    HF_TOKEN:
  ports: ["8000:8000"]
  volumes: ["data:/data"]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Exceeds the 25 s drain timeout plus 3 s to flush the last responses.
  stop_grace_period: 30s

services:
  cpu:
    <<: *server
    profiles: [cpu]
    image: sigmaserve:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}

  gpu:
    <<: *server
    profiles: [gpu]
    image: sigmaserve:cuda
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  data:
