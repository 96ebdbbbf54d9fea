# docker compose up --build [--scale worker=N]
# Settings go into a file named .env: see docs/compose.md.
name: paceline

x-paceline: &paceline
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # a drain takes up to 30
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file:
    - {path: .env, required: false}
  depends_on:
    redis: {condition: service_healthy}

x-redis: &redis
  PACELINE_REDIS_URL: redis://redis:6379
  PACELINE_REDIS_PASSWORD: &password ${PACELINE_REDIS_PASSWORD:-paceline}

services:
  redis:
    image: redis:8.2.8-alpine
    # It holds only open requests, so nothing is written to disk.
    command: [redis-server, --requirepass, *password, --save, "", --appendonly, "no"]
    user: redis
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: *password
    healthcheck:
      test: [CMD-SHELL, "redis-cli -h 127.0.0.1 -p 6379 ping | grep -q PONG"]
      interval: 5s

  gateway:
    <<: *paceline
    command: [gateway, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *redis
      # Prometheus reaches it as `gateway`. With no API key, other host names are refused, as on
      # loopback. Once GATEWAY_ADDRESS is set, any name is accepted unless some are listed.
      PACELINE_ALLOWED_HOSTS: gateway,${PACELINE_ALLOWED_HOSTS:-${GATEWAY_ADDRESS:+*}}
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1:8080}:8080
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:8080/livez")
      interval: 10s
      start_period: 30s

  worker:
    <<: *paceline
    command: [worker]
    environment:
      <<: *redis
      PACELINE_CACHE_DIR: /cache/paceline
      HF_HOME: /cache/huggingface
    volumes: &models
      - cache:/cache # one worker fetches a model, under a lock, while the others wait
      - ./models:/models:ro
    healthcheck: &rare-check
      test: [CMD, paceline, status, --require-local]
      # Rarely, since each check takes CPU time from the model.
      interval: 1m
      start_interval: 30s
      start_period: 30m # a first download

  # docker compose up drafter: on a spare machine, with DRAFTER_REDIS_URL set
  drafter:
    <<: *paceline
    profiles: [drafter]
    depends_on: {}
    command: [drafter]
    environment:
      # A PACELINE_REDIS_PASSWORD in .env overrides the password in either URL.
      PACELINE_REDIS_URL: ${DRAFTER_REDIS_URL:-redis://:paceline@redis:6379}
      PACELINE_MODEL: ${DRAFTER_MODEL:-} # so that it does not inherit the workers' target
      PACELINE_HF_REPO: ""
      PACELINE_HF_FILE: ""
      PACELINE_CACHE_DIR: /cache/paceline
      HF_HOME: /cache/huggingface
    volumes: *models
    healthcheck:
      <<: *rare-check
      test: [CMD, paceline, status, --require-local-drafter]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./grafana/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.4.3
    restart: unless-stopped
    depends_on: [prometheus]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
      GF_AUTH_ANONYMOUS_ENABLED: ${GRAFANA_ANONYMOUS:-true} # as a viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/service.json
    ports:
      - ${GRAFANA_ADDRESS:-127.0.0.1:3000}:3000
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m

volumes:
  cache:
  prometheus:
  grafana:
