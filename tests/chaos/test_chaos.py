"""A short chaos run."""

import asyncio

import pytest

from tests.chaos.run import run_chaos


@pytest.mark.timeout(400)
def test_every_kind_of_fault_leaves_replies_exact_and_nothing_behind(small_model):
    report = asyncio.run(run_chaos(small_model, requests=300, faults=20, seed=0))
    assert report.problems == []
    assert len(report.faults) == 20
    assert report.resumed
    assert report.handed_over
    assert report.has_remote_drafts
