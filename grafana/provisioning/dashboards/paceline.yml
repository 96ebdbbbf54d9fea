apiVersion: 1
providers:
  - name: paceline
    folder: Paceline
    type: file
    options:
      path: /etc/grafana/dashboards
