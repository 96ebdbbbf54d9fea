groups:
  - name: paceline
    rules:
      - alert: PacelineGatewayDown
        expr: up{job="paceline-gateway"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} does not answer."

      - alert: PacelineRedisUnreachable
        expr: |
          up{job="paceline-fleet"} == 0 and on (instance) up{job="paceline-gateway"} == 1
          unless on (instance) paceline_redis_refusal == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot reach Redis."

      # The average also catches a Redis that hovers at its maxmemory.
      - alert: PacelineRedisRefuses
        expr: max by (cause) (avg_over_time(paceline_redis_refusal[5m])) > 0.1
        labels: {severity: critical}
        annotations:
          summary: "Redis refuses requests. The cause: {{ $labels.cause }}."

      - alert: PacelineWorkerSick
        expr: max by (model, cause) (paceline_worker_fault) == 1
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.model }} is sick: {{ $labels.cause }}"

      # An upgrade of the weights mixes them for a while.
      - alert: PacelineMixedWeights
        expr: max by (model) (paceline_distinct_weights) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model }} run different weights."

      # Models that are loaded on demand need no worker while nobody asks for them.
      - alert: PacelineNoWorker
        expr: max(up{job="paceline-fleet"}) == 1 unless on () (paceline_workers > 0 or paceline_model_state)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker is serving any model."

      # A model that is retired on purpose stops alerting after an hour.
      - alert: PacelineModelUnserved
        expr: |
          (max by (model) (max_over_time(paceline_workers[1h]))
          unless on (model) (paceline_workers > 0 or paceline_model_state))
          and on () (paceline_workers > 0 or paceline_model_state)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has lost its last worker."

      - alert: PacelineModelFailsToLoad
        expr: max by (model, error) (paceline_model_state{error!=""})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} could not be loaded: {{ $labels.error }}"

      - alert: PacelineModelsThrash
        expr: max by (model) (rate(paceline_model_load_seconds_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps being loaded. Raise --models-max or --models-memory, or pin it."

      - alert: PacelineRequestsFailing
        expr: |
          sum by (model) (rate(paceline_requests_total{outcome="error"}[5m]))
          / sum by (model) (rate(paceline_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} end with an error."

      - alert: PacelineQueueBacklog
        expr: max by (model) (paceline_queue_oldest_age_seconds) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 30 s for {{ $labels.model }}. Add a worker."

      - alert: PacelineKvPoolFull
        expr: max by (model, worker) (rate(paceline_num_preemptions_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps pausing requests. Raise -c, or lower -np."

      - alert: PacelineSpeculationNotPaying
        expr: |
          max by (model, worker) (rate(paceline_plain_decode_seconds_total[10m]))
          / max by (model, worker) (rate(paceline_decode_seconds_total[10m])) < 0.85
          and on (model, worker) rate(paceline_spec_decode_num_draft_tokens_total[10m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Drafting slows {{ $labels.worker }} down. Use --speculate auto with no bounds."
