# Two daemons that share one queue in PostgreSQL, and a bucket in MinIO. See docs/cluster.md.
# Set SHARDMILL_TOKEN, POSTGRES_PASSWORD and MINIO_PASSWORD, each to `openssl rand -hex 24`,
# and run `docker compose -f deploy/compose/compose.yaml up --build`.
name: shardmill

x-daemon: &daemon
  build:
    context: ../..
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  restart: unless-stopped
  init: true
  environment:
    SHARDMILL_TOKEN: ${SHARDMILL_TOKEN:?set the token that clients will send}
    SHARDMILL_DATABASE_URL: postgresql://shardmill:${POSTGRES_PASSWORD:?set a password}@postgres:5432/shardmill
    SHARDMILL_ROOT: s3://shardmill
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ALLOW_HTTP: "true"
    AWS_REGION: us-east-1
    AWS_ACCESS_KEY_ID: shardmill
    AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?set a password}
  depends_on:
    postgres:
      condition: service_healthy
    minio:
      condition: service_healthy

services:
  daemon-1:
    <<: *daemon
    ports: ["127.0.0.1:8000:8000"]

  daemon-2:
    <<: *daemon
    ports: ["127.0.0.1:8001:8000"]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: shardmill
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a password}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, shardmill]
      interval: 2s
      retries: 30

  minio:
    image: ${MINIO_IMAGE:-minio/minio}
    restart: unless-stopped
    # A folder at the top of MinIO's drive is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/shardmill && exec minio server /data --address :9000"]
    environment:
      MINIO_ROOT_USER: shardmill
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?set a password}
      MINIO_UPDATE: "off"
      MINIO_CALLHOME_ENABLE: "off"
      MINIO_BROWSER: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["minio:/data"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30

volumes:
  postgres:
  minio:
