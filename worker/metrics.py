"""A worker's Prometheus metrics. It opens no port: their text goes out with its heartbeat."""

from collections.abc import Sequence

from common.protocol.messages import Timings
from common.protocol.metrics import Metrics

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


class WorkerMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        counter, histogram = self._counter, self._histogram
        self.generated = counter("generation_tokens", "Tokens added to replies")
        self.preemptions = counter("num_preemptions", "Requests preempted for a full KV pool")
        self.cached = counter("prompt_tokens_cached", "Prompt tokens that needed no prefill")
        self.host_bytes = self._gauge("cache_ram_bytes", "Sequences kept in host memory")
        self.failovers = counter("failovers", "Requests taken over from another worker")
        self.queue_wait = histogram("request_queue_time_seconds", "From the queue to a slot")
        self.cancel_latency = histogram("cancel_latency_seconds", "From a cancel to a free slot")
        self._prompt_time = histogram("request_prefill_time_seconds", "From a slot to a token")
        self._decode_time = histogram("request_decode_time_seconds", "From first token to last")
        self._prompt_tokens = counter("prompt_tokens", "Tokens prefilled, for a prompt or a resume")
        self._embedded = counter("embedded_inputs", "Inputs embedded, or documents scored")
        self._step_seconds = histogram("step_seconds", "Time of a step, drafting included")
        self._batch_size = histogram("pass_rows", "Tokens in a target pass", buckets=_BATCH_SIZES)
        self._proposed = counter(
            "spec_decode_num_draft_tokens", "Drafted tokens that the target verified", "drafter"
        )
        self._accepted = counter(
            "spec_decode_num_accepted_tokens", "Drafted tokens that the target accepted", "drafter"
        )
        self._decode_seconds = counter(
            "decode_seconds", "Time spent drafting and verifying, in steps with no prefill"
        )
        self._plain_seconds = counter(
            "plain_decode_seconds", "Estimated time for those steps' tokens with no drafts"
        )
        self.remote_wait = counter("remote_draft_wait_seconds", "Time spent waiting for drafters")
        self.remote_delay = histogram(
            "remote_draft_round_trip_seconds", "To a drafter and back, as a moving average"
        )
        self.remote_garbled = counter(
            "remote_draft_garbled", "Drafters' messages that were invalid"
        )
        self.tiles_encoded = counter("image_tiles_encoded", "Tiles that the projector encoded")
        self.tiles_reused = counter("image_tiles_reused", "Tiles that were kept as encoded")
        self.encode_seconds = counter("image_encode_seconds", "Time spent encoding images")
        self.head_seconds = counter(
            "spec_decode_head_seconds", "Time that a trained head has taken"
        )
        self.head_active = self._gauge(
            "spec_decode_head_active", "1 while a head follows the target"
        )
        # These series exist from the start. Another drafter's appear with its first token.
        matches = "lookup", "recall", "prediction", "grammar"
        for drafter in ("draft_model", "remote_drafter", *matches):
            self.add_drafter(drafter)

    def add_drafter(self, name: str) -> None:
        self._proposed.labels(name)
        self._accepted.labels(name)

    def count_step(self, seconds: float, batch_size: int, prefill_tokens: int) -> None:
        self._step_seconds.observe(seconds)
        self._batch_size.observe(batch_size)
        self._prompt_tokens.inc(prefill_tokens)

    def count_prefill(self, tokens: int) -> None:
        self._prompt_tokens.inc(tokens)

    def count_decoding(self, seconds: float, plain_seconds: float) -> None:
        self._decode_seconds.inc(seconds)
        self._plain_seconds.inc(plain_seconds)

    def count_draft(self, drafters: Sequence[str], accepted: int) -> None:
        """Takes the drafter of each verified token. The first `accepted` of them were kept."""
        for drafter in set(drafters):
            self._proposed.labels(drafter).inc(drafters.count(drafter))
            self._accepted.labels(drafter).inc(drafters[:accepted].count(drafter))

    def count_embedded(self, inputs: int, timings: Timings) -> None:
        self._embedded.inc(inputs)
        self._prompt_time.observe(timings.prompt_seconds)

    def count_reply(self, timings: Timings) -> None:
        self._prompt_time.observe(timings.prompt_seconds)
        self._decode_time.observe(timings.decode_seconds)
