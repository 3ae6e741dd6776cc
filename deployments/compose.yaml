# A Prefect server on PostgreSQL, with workers. Set the two passwords, then:
#   docker compose -f deployments/compose.yaml up --build       (add --profile gpu before `up` for the GPU worker)
name: ckptflow

x-ckptflow: &ckptflow
  image: ckptflow
  pull_policy: never
  init: true

x-client: &client
  PREFECT_API_URL: http://server:4200/api
  PREFECT_UI_URL: http://127.0.0.1:4200
  PREFECT_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING:?set it to user:password}

x-worker: &worker
  <<: *ckptflow
  restart: unless-stopped
  stop_grace_period: 40s # to hand its jobs back
  environment:
    <<: *client
    # Passed on only if they are set.
    HF_TOKEN:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
  volumes:
    - cache:/cache
    - models:/models
  depends_on:
    deploy:
      condition: service_completed_successfully

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to letters and digits}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 3s
      retries: 40

  server:
    <<: *ckptflow
    build:
      context: ..
      dockerfile: deployments/Dockerfile
    restart: unless-stopped
    command: [uvicorn, --factory, "ckptflow.deployments.server:make_app", --host, 0.0.0.0, --port, "4200", --no-access-log]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING}
      CKPTFLOW_ALLOWED_HOSTS: server,${CKPTFLOW_ALLOWED_HOSTS:-}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
    ports:
      - 127.0.0.1:4200:4200
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 60
    depends_on:
      postgres:
        condition: service_healthy

  deploy:
    <<: *ckptflow
    command: [ckptflow, deploy]
    environment: *client
    depends_on:
      server:
        condition: service_healthy

  cpu:
    <<: *worker
    command: [ckptflow, worker, cpu]

  gpu:
    <<: *worker
    profiles: [gpu]
    command: [ckptflow, worker, gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  cache:
  database:
  models:
