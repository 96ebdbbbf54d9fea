"""Prefills the images of prompts: it has their tiles encoded, and runs each in passes of its own.

It does a little before each step. While other requests can go on, it takes half of the time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from common.protocol.messages import Failed, Job
from worker.backend.vision import Embeddings, Encoding, ImageError, Projector
from worker.engine import prefill
from worker.engine.encoder_cache import EncoderCache
from worker.engine.job_check import overflow
from worker.kv.cache import PrefixCache
from worker.metrics import WorkerMetrics
from worker.slots.images import ImagePrompt, PlacedTile
from worker.slots.slot import Slot

_SLICE_SECONDS = 0.1  # of encoding, for which Stop and the other replies wait


class Vision(NamedTuple):
    projector: Projector
    context_limit: int  # as on the model's card, since a gateway cannot count an image's tokens
    cache_bytes: int  # for encoded tiles


@dataclass
class _Encoder:
    """The one image that is being encoded."""

    slot: Slot
    encoding: Encoding
    tiles: list[PlacedTile]  # still to come


class ImagePrefill:
    def __init__(self, vision: Vision | None, cache: PrefixCache, metrics: WorkerMetrics) -> None:
        self._vision, self._cache, self._pool = vision, cache, cache.pool
        self._encoded = EncoderCache(vision.cache_bytes if vision else 0)
        self._metrics = metrics
        # The requests with images, in the order of their turns, and their tiles that await a pass.
        self.requests: dict[Slot, dict[int, Embeddings]] = {}
        self._encoder: _Encoder | None = None
        self._resumes_at = 0.0

    def lay_out(self, job: Job) -> ImagePrompt | Failed:
        if not self._vision:
            return Failed("worker_error", "The job has images, and this worker has no projector.")
        limit = self._vision.context_limit
        try:
            prompt = ImagePrompt(job, self._projector.lay_out(job.images), limit)
        except ImageError as error:
            return Failed("invalid_image", f"Could not process image: {error}.")
        return prompt if prompt.room > 0 or job.counts_only else overflow(len(prompt.tokens), limit)

    def admit(self, slot: Slot) -> None:
        if slot.images:
            self.requests[slot] = {}

    def release(self, slot: Slot) -> None:
        """Gives up a request's encoding. The tiles that are done stay cached."""
        if self._encoder and self._encoder.slot is slot:
            self._stop_encoding()
        if self.requests.pop(slot, None) is not None and not slot.may_cache:
            self._encoded.forget(slot.scope)

    def advance(self, running: Sequence[Slot]) -> tuple[Slot | None, Failed | None]:
        """Does a slice of encoding or a pass, if it is the images' turn. Returns the request that
        has gained cells, or the one that has a bad image, with its ending."""
        waiting = [slot for slot in self.requests if slot.sequence and slot.is_at_tile]
        started_at = self._pool.clock()
        if not waiting or (len(waiting) < len(running) and started_at < self._resumes_at):
            return None, None
        waiting.sort(key=lambda slot: slot.job.is_background)
        failure = None
        if slot := next(filter(self._has_next_tile, waiting), None):
            self._run(slot, [each.n_past for each in running if each.is_decoding])
        else:
            if self._encoder and self._encoder.slot not in running:
                self._stop_encoding()  # it was preempted
            self._encoder = self._encoder or self._start_encoding(waiting[0])
            encoder = self._encoder
            if failure := self._encode(encoder):
                slot = encoder.slot
        self._resumes_at = 2 * self._pool.clock() - started_at
        return slot, failure

    @property
    def _projector(self) -> Projector:
        assert self._vision
        return self._vision.projector

    def _has_next_tile(self, slot: Slot) -> bool:
        own, ready = slot.kv_tokens[slot.n_past], self.requests[slot]
        if own not in ready and (found := self._encoded.get(slot.scope, own)) is not None:
            ready[own] = found
            self._metrics.tiles_reused.inc()
        return own in ready

    def _start_encoding(self, slot: Slot) -> _Encoder:
        """Starts on what a request lacks of its next image. Its later images go to the back."""
        ready = self.requests[slot] = self.requests.pop(slot)
        image = slot.tiles_left[0].image
        tiles = [
            tile
            for tile in slot.tiles_left
            if tile.image == image and tile.id not in ready
            if self._encoded.get(slot.scope, tile.id) is None
        ]
        images = slot.job.images[: image + 1]
        return _Encoder(slot, self._projector.encode(images, [t.number for t in tiles]), tiles)

    def _encode(self, encoder: _Encoder) -> Failed | None:
        slot, tile, started_at = encoder.slot, encoder.tiles[0], self._pool.clock()
        try:
            embeddings = encoder.encoding.advance(_SLICE_SECONDS)
        except ImageError as error:
            return Failed("invalid_image", f"Could not process image {tile.image + 1}: {error}.")
        finally:
            self._metrics.encode_seconds.inc(self._pool.clock() - started_at)
        if embeddings is None:
            return None
        if not np.isfinite(embeddings).all():  # in the pool, they would spread to other requests
            return Failed("worker_error", "The projector's output for an image is not finite.")
        self._metrics.tiles_encoded.inc()
        self.requests[slot][tile.id] = embeddings
        self._encoded.put(slot.scope, tile.id, embeddings)
        del encoder.tiles[0]
        if not encoder.tiles:
            self._stop_encoding()
        return None

    def _stop_encoding(self) -> None:
        assert self._encoder
        self._encoder.encoding.close()
        self._encoder = None

    def _run(self, slot: Slot, decode_contexts: list[int]) -> None:
        """Runs a request's next tile, or as much of it as a prompt's chunk would have."""
        assert slot.sequence
        placed, done = slot.tiles_left[0], slot.n_past
        first, count = done - placed.start, placed.end - done
        if placed.tile.is_causal and decode_contexts:
            count = min(count, prefill.size_with_decodes(done, count, decode_contexts, self._pool))
        elif placed.tile.is_causal:
            count = min(count, prefill.size_alone(done, count, count, self._pool))
        embeddings = self.requests[slot][placed.id][first : first + count]
        decode = partial(
            self._projector.decode, tile=placed.tile, first=first, embeddings=embeddings
        )
        self._cache.make_room(count)
        self._pool.run_tile(slot.sequence, [placed.id] * count, decode)
        self._metrics.count_prefill(count)
        if slot.n_past == placed.end:
            del self.requests[slot][placed.id]
