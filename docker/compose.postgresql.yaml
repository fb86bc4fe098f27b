# Stores jobs in PostgreSQL, instead of a SQLite file in the data volume. With POSTGRES_PASSWORD set:
#   docker compose -f docker/compose.yaml -f docker/compose.postgresql.yaml --profile cpu up
x-server: &server
  environment:
    SIGMASERVE_JOB_STORE: postgresql://sigmaserve@postgresql/sigmaserve
    # libpq reads this, so the password needs no URL encoding.
    PGPASSWORD: ${POSTGRES_PASSWORD:?the database needs a password}
  depends_on:
    postgresql: {condition: service_healthy}

services:
  cpu: *server
  gpu: *server

  # It publishes no port.
  postgresql:
    image: postgres:15
    environment:
      POSTGRES_USER: sigmaserve
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?the database needs a password}
    volumes: ["jobs:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the image's temporary server during initialization listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=sigmaserve]
      interval: 2s
      retries: 30
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  jobs:
