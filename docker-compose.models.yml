# docker compose -f docker-compose.yml -f docker-compose.models.yml up --build
# Serves every GGUF in ./models, and any that MODELS_CONFIG lists, each loaded on demand.
services:
  worker:
    # The gateway that `up` starts is idle: clients reach the published one, through the same Redis.
    command: [up, --models-dir, /models/, --host, 127.0.0.1, --port, "0"]
    environment:
      PACELINE_CONFIG: ${MODELS_CONFIG:-}
