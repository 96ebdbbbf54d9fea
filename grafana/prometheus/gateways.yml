# Every gateway by its own address, not a load balancer's. Prometheus notices a change to this file.
# Workers are not listed: their metrics come through the gateways.
- targets:
    - gateway:8080
