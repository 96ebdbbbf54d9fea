# docker compose -f docker-compose.yml -f docker-compose.share.yml up --build
# Publishes Redis, for drafters and workers on other machines: see docs/remote-drafting.md.
services:
  redis:
    environment:
      REDISCLI_AUTH: ${PACELINE_REDIS_PASSWORD:?set a password of your own in .env}
    ports:
      - ${REDIS_ADDRESS:?set it in .env, to this machine's local address and a port}:6379
