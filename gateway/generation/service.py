"""Builds the parts that routes use, and runs their background tasks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from common.broker.connection import connect_async
from common.broker.gateway_side import GatewayBroker
from gateway.auth.keys import KeyRing
from gateway.config import GatewayConfig
from gateway.generation.admission import Admission
from gateway.generation.catalog import Catalog
from gateway.generation.drain import Drain
from gateway.generation.image_decoder import ImageDecoder
from gateway.generation.preprocessor import Preprocessor
from gateway.generation.records import Records
from gateway.generation.redis_health import RedisHealth
from gateway.generation.relay import Relay
from gateway.generation.retry import Retry
from gateway.generation.submitter import Submitter
from gateway.monitoring.metrics import GatewayMetrics
from gateway.prompt.pool import EncoderPool


class Service:
    def __init__(self, config: GatewayConfig) -> None:
        self.config, limits = config, config.limits
        self.keys = KeyRing(config.access.api_keys, config.access.keys_file)
        self.metrics = metrics = GatewayMetrics()
        self._broker = broker = GatewayBroker(connect_async(config.redis_url))
        self._encoders = EncoderPool()
        self.redis_health = health = RedisHealth(broker)
        self._relay = relay = Relay(broker, health, limits)
        self.drain = drain = Drain(relay)
        retry, admission = Retry(broker, drain, limits), Admission(limits)
        self.catalog = catalog = Catalog(broker, health, retry, self._encoders, config)
        self.images = ImageDecoder(config.images)
        self.preprocessor = Preprocessor(config, admission, catalog, self._encoders, self.images)
        self.records = Records(broker, retry, relay, metrics)
        self.submitter = Submitter(
            config, broker, retry, relay, metrics, drain, admission, catalog, self.preprocessor
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        relay = self._relay
        try:
            async with anyio.create_task_group() as tasks:
                for loop in (relay.listen, relay.watch, self.catalog.watch, self.keys.watch):
                    tasks.start_soon(loop)
                tasks.start_soon(self.redis_health.watch)
                yield
                tasks.cancel_scope.cancel()
        finally:
            await self._encoders.close()
            await self.images.close()
            await self._broker.close()
