# promtool test rules alerts.test.yml
# Each case holds a healthy twin, which must stay quiet. Samples are a minute apart.
rule_files: [alerts.yml]

tests:
  - name: a dead gateway is told from one that has lost Redis, and neither blames the workers
    interval: 1m
    input_series:
      - {series: 'up{job="paceline-gateway", instance="dead"}', values: 0x10}
      - {series: 'up{job="paceline-fleet", instance="dead"}', values: 0x10}
      - {series: 'up{job="paceline-gateway", instance="cut"}', values: 1x10}
      - {series: 'up{job="paceline-fleet", instance="cut"}', values: 0x10}
    alert_rule_test:
      - alertname: PacelineGatewayDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: paceline-gateway, instance: dead}
            exp_annotations: {summary: The gateway dead does not answer.}
      - alertname: PacelineRedisUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: paceline-fleet, instance: cut}
            exp_annotations: {summary: The gateway cut cannot reach Redis.}
      - {alertname: PacelineNoWorker, eval_time: 5m, exp_alerts: []}

  - name: a Redis that refuses, even now and then, is named by its cause and not as unreachable
    interval: 1m
    input_series:
      - {series: 'up{job="paceline-gateway", instance="a"}', values: 1x10}
      - {series: 'up{job="paceline-fleet", instance="a"}', values: 0x10}
      - {series: 'paceline_redis_refusal{instance="a", cause="permissions"}', values: 1x10}
      - {series: 'paceline_redis_refusal{instance="b", cause="permissions"}', values: 1x10}
      - {series: 'paceline_redis_refusal{instance="c", cause="memory"}', values: 0 1 0 1 0 0}
      - {series: 'paceline_redis_refusal{instance="a", cause="replica"}', values: 0x10}
    alert_rule_test:
      - alertname: PacelineRedisRefuses
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, cause: permissions}
            exp_annotations: {summary: "Redis refuses requests. The cause: permissions."}
          - exp_labels: {severity: critical, cause: memory}
            exp_annotations: {summary: "Redis refuses requests. The cause: memory."}
      - {alertname: PacelineRedisUnreachable, eval_time: 5m, exp_alerts: []}

  - name: a worker that keeps restarting gives one alert, with its cause
    interval: 1m
    input_series:
      - {series: 'paceline_worker_fault{model="chat", worker="a", cause="NaN logits"}', values: 1x4 stale}
      - {series: 'paceline_worker_fault{model="chat", worker="well"}', values: 0x9}
      - {series: 'paceline_worker_fault{model="chat", worker="b", cause="NaN logits"}', values: 1x4 stale}
    alert_rule_test:
      - alertname: PacelineWorkerSick
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat, cause: NaN logits}
            exp_annotations: {summary: "A worker of chat is sick: NaN logits"}
      - {alertname: PacelineWorkerSick, eval_time: 7m, exp_alerts: []}

  - name: weights that differ only during an upgrade are no alert
    interval: 1m
    input_series:
      - {series: 'paceline_distinct_weights{model="chat"}', values: 2x20}
      - {series: 'paceline_distinct_weights{model="code"}', values: 1x9 2x4 1x5}
    alert_rule_test:
      - alertname: PacelineMixedWeights
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: The workers of chat run different weights.}

  - name: one model loses its workers, and later the other
    interval: 1m
    input_series:
      - {series: 'up{job="paceline-fleet", instance="a"}', values: 1x30}
      - {series: 'paceline_workers{instance="a", model="chat"}', values: 2x4 stale}
      - {series: 'paceline_workers{instance="a", model="code"}', values: 1x14 stale}
    alert_rule_test:
      - {alertname: PacelineModelUnserved, eval_time: 6m, exp_alerts: []}
      - alertname: PacelineModelUnserved
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: chat}
            exp_annotations: {summary: chat has lost its last worker.}
      - {alertname: PacelineNoWorker, eval_time: 10m, exp_alerts: []}
      - alertname: PacelineNoWorker
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No worker is serving any model.}
      - {alertname: PacelineModelUnserved, eval_time: 20m, exp_alerts: []}

  - name: errors count over all gateways
    interval: 1m
    input_series:
      - {series: 'paceline_requests_total{instance="a", model="chat", outcome="error"}', values: 0+10x20}
      - {series: 'paceline_requests_total{instance="b", model="chat", outcome="stop"}', values: 0+90x20}
      - {series: 'paceline_requests_total{instance="a", model="code", outcome="error"}', values: 0+1x20}
      - {series: 'paceline_requests_total{instance="b", model="code", outcome="abort"}', values: 0+99x20}
    alert_rule_test:
      - alertname: PacelineRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: Over 5% of requests to chat end with an error.}

  - name: two gateways give one backlog alert, and do not add up to one
    interval: 1m
    input_series:
      - {series: 'paceline_queue_oldest_age_seconds{instance="a", model="chat"}', values: 40x20}
      - {series: 'paceline_queue_oldest_age_seconds{instance="b", model="chat"}', values: 41x20}
      - {series: 'paceline_queue_oldest_age_seconds{instance="a", model="code"}', values: 20x20}
      - {series: 'paceline_queue_oldest_age_seconds{instance="b", model="code"}', values: 20x20}
    alert_rule_test:
      - {alertname: PacelineQueueBacklog, eval_time: 3m, exp_alerts: []}
      - alertname: PacelineQueueBacklog
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: Requests wait over 30 s for chat. Add a worker.}

  - name: one burst of pauses is no alert
    interval: 1m
    input_series:
      - {series: 'paceline_num_preemptions_total{model="chat", worker="tight"}', values: 0+1x30}
      - {series: 'paceline_num_preemptions_total{model="chat", worker="roomy"}', values: 0x15 9x14}
    alert_rule_test:
      - alertname: PacelineKvPoolFull
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, model: chat, worker: tight}
            exp_annotations: {summary: "tight keeps pausing requests. Raise -c, or lower -np."}

  - name: only a worker that drafts and loses by it alerts
    interval: 1m
    input_series:
      - {series: 'paceline_plain_decode_seconds_total{model="chat", worker="loses"}', values: 0+20x30}
      - {series: 'paceline_decode_seconds_total{model="chat", worker="loses"}', values: 0+40x30}
      - {series: 'paceline_spec_decode_num_draft_tokens_total{model="chat", worker="loses"}', values: 0+99x30}
      - {series: 'paceline_plain_decode_seconds_total{model="chat", worker="gains"}', values: 0+60x30}
      - {series: 'paceline_decode_seconds_total{model="chat", worker="gains"}', values: 0+40x30}
      - {series: 'paceline_spec_decode_num_draft_tokens_total{model="chat", worker="gains"}', values: 0+99x30}
      - {series: 'paceline_plain_decode_seconds_total{model="chat", worker="plain"}', values: 0+20x30}
      - {series: 'paceline_decode_seconds_total{model="chat", worker="plain"}', values: 0+40x30}
      - {series: 'paceline_spec_decode_num_draft_tokens_total{model="chat", worker="plain"}', values: 0x30}
    alert_rule_test:
      - alertname: PacelineSpeculationNotPaying
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: info, model: chat, worker: loses}
            exp_annotations: {summary: Drafting slows loses down. Use --speculate auto with no bounds.}

  - name: models on demand need no worker, but should neither fail nor keep being loaded
    interval: 1m
    input_series:
      - {series: 'up{job="paceline-fleet", instance="a"}', values: 1x40}
      - {series: 'paceline_workers{model="idle"}', values: 1 0x39}
      - {series: 'paceline_workers{model="swapped"}', values: 0x9 1x30}
      - {series: 'paceline_model_state{model="idle", state="unloaded"}', values: 1x40}
      - {series: 'paceline_model_state{model="cut", error="it is truncated"}', values: 1x40}
      - {series: 'paceline_model_load_seconds_total{model="idle"}', values: 0 20x39}
      - {series: 'paceline_model_load_seconds_total{model="swapped"}', values: 0+10x40}
    alert_rule_test:
      - {alertname: PacelineNoWorker, eval_time: 8m, exp_alerts: []}
      - {alertname: PacelineModelUnserved, eval_time: 20m, exp_alerts: []}
      - alertname: PacelineModelFailsToLoad
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, model: cut, error: it is truncated}
            exp_annotations: {summary: "cut could not be loaded: it is truncated"}
      - alertname: PacelineModelsThrash
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model: swapped}
            exp_annotations:
              summary: swapped keeps being loaded. Raise --models-max or --models-memory, or pin it.
