"""The routes about the fleet: slots, health and metrics."""

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from gateway.generation.service import Service
from gateway.monitoring.fleet_metrics import FleetCollector
from gateway.web.http import JsonResponse
from gateway.web.openapi import get


class FleetRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            get("/slots", self._slots),
            get("/health", self._health),
            get("/v1/health", self._health),
            get("/livez", self._live),
            get("/metrics", self._metrics),
            get("/metrics/fleet", self._fleet_metrics),
        ]

    async def _slots(self, request: Request) -> Response:
        """Every slot of the fleet"""
        fleet = await self._service.catalog.fleet()
        return JsonResponse(
            [
                {"id": index, "worker": worker.name, "model": worker.model}
                | {"is_processing": slot.state != "idle"}
                | msgspec.structs.asdict(slot)
                for worker in fleet.workers
                for index, slot in enumerate(worker.slots)
            ]
        )

    async def _health(self, request: Request) -> Response:
        """Whether a request could be served"""
        self._service.drain.refuse_if_begun()
        await self._service.redis_health.check()
        catalog = self._service.catalog
        if not (await catalog.refresh() or catalog.on_demand.models):
            raise catalog.no_worker()
        await catalog.warm()
        # Other models can still be served, so a proxy should not take this gateway out.
        warning = {"warning": catalog.no_worker().message} if catalog.lacks_default else {}
        return JsonResponse({"status": "ok"} | warning)

    async def _live(self, request: Request) -> Response:
        """Whether the process lives"""
        return JsonResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        """This gateway's Prometheus metrics"""
        metrics = self._service.metrics
        metrics.expect(self._service.catalog.names())
        metrics.show_refusal(self._service.redis_health.refusal)
        return Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _fleet_metrics(self, request: Request) -> Response:
        """The fleet's Prometheus metrics"""
        fleet = await self._service.catalog.fleet(with_metrics=True)
        return Response(generate_latest(FleetCollector(fleet)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
