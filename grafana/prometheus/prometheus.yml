global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # What each gateway's own clients saw. Queries add these up.
  - job_name: paceline-gateway
    file_sd_configs:
      - files: [gateways.yml]

  # The queues and all workers, which every gateway reports alike, so that any one may be down.
  # Queries take `max without (instance)` first.
  - job_name: paceline-fleet
    metrics_path: /metrics/fleet
    file_sd_configs:
      - files: [gateways.yml]
