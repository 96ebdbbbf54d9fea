"""Fixtures for the broker's tests."""

import asyncio

import pytest

from tests.support.broker import Fleet


@pytest.fixture
def fleet(redis_server):
    with asyncio.Runner() as runner:
        fleet = Fleet(redis_server, runner)
        yield fleet
        runner.run(fleet.gateway.close())
