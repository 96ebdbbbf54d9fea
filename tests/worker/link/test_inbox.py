"""The decode loop's inbox."""

from tests.support.scripted import job
from worker.link.inbox import Inbox


def test_a_cancel_that_overtakes_its_job_comes_again_with_the_job():
    inbox = Inbox()

    def claim():
        inbox.cancel(["a"])
        inbox.take(wait=False)  # the decode loop, which knows no such request yet
        return [job("a"), job("b")]

    inbox.fill(claim)
    assert inbox.take(wait=False) == ([job("a"), job("b")], {"a"})
