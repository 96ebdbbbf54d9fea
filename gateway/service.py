"""The path of every request through the gateway: reserve, tokenize, enqueue, follow, let go."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from common.broker.connection import connect_async
from common.broker.gateway_side import GatewayBroker
from common.errors import RequestError
from gateway.catalog import Catalog
from gateway.config import GatewayConfig
from gateway.metrics import GatewayMetrics
from gateway.prompt.pool import EncoderPool
from gateway.relay import Relay
from gateway.reply import Reply
from gateway.request import GenerationRequest
from gateway.request_log import log_reply


class Service:
    def __init__(self, config: GatewayConfig) -> None:
        self.config = config
        self.metrics = GatewayMetrics()
        self.broker = GatewayBroker(connect_async(config.redis_url))
        self._encoders = EncoderPool()
        self.catalog = Catalog(self.broker, self._encoders)
        self._relay = Relay(self.broker)
        self._farewell: RequestError | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with anyio.create_task_group() as duties:
                for duty in (self._relay.listen, self._relay.watch, self.catalog.keep_fresh):
                    duties.start_soon(duty)
                yield
                duties.cancel_scope.cancel()
        finally:
            await self._encoders.close()
            await self.broker.close()

    def shut_down(self) -> None:
        """Ends open replies with an error: a stream that just stops would look complete."""
        self._farewell = RequestError(
            "The gateway is shutting down.", status=503, code="gateway_shutdown"
        )
        self._relay.fail_all(self._farewell)

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[Reply]:
        """Queues a request. Leaving the block before the reply has ended cancels it."""
        arrived_at = time.monotonic()
        # A call to Redis is never cut short: its effect would be unknown, and so not undone.
        with anyio.CancelScope(shield=True):
            card_id, card = await self.catalog.find(request.model)
            await self._reserve(request.id, card.name)
        reply = None
        try:
            mailbox = self._relay.open(request.id)
            tokens = await self._encoders.encode(card_id, card, request.prompt)
            predicted: list[int] = []
            if request.prediction:
                predicted = await self._encoders.encode(card_id, card, request.prediction)
            job = request.to_job(tokens, card, self.config.sampling_defaults, predicted)
            if self._farewell:
                raise self._farewell
            with anyio.CancelScope(shield=True):
                await self.broker.enqueue(job, card.queue)
            reply = Reply(job, card.name, mailbox, self.metrics, arrived_at)
            with self.metrics.open_requests.labels(card.name).track_inprogress():
                yield reply
        finally:
            self._relay.close(request.id)
            if reply:
                seconds = time.monotonic() - arrived_at
                self.metrics.count_request(card.name, reply.outcome, seconds)
                log_reply(reply, seconds, request.prompt if self.config.log_prompts else None)
            if not (reply and reply.has_ended_in_redis):
                with anyio.CancelScope(shield=True):
                    await self._relay.abandon(request.id)

    async def _reserve(self, request_id: str, model: str) -> None:
        if not await self.broker.reserve(request_id, model):
            raise RequestError(
                f"`request_id` {request_id} is in use.",
                param="request_id",
                status=409,
                code="request_id_in_use",
            )
