"""Random traffic whose requests are greedy, since sampling would take most of a test's time."""

from msgspec.structs import replace

from common.protocol.messages import Sampling
from tests.worker.kv.traffic import Traffic


class GreedyTraffic(Traffic):
    def _request(self):
        request = super()._request()
        return replace(request, sampling=Sampling(), max_tokens=min(request.max_tokens, 60))
