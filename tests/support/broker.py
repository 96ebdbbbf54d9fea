"""Both sides of the broker on a real Redis, with no gateway or worker around them."""

import rq
from rq.serializers import JSONSerializer

from common.broker.connection import connect_async
from common.broker.gateway_side import Cursor, GatewayBroker, RequestOptions
from common.broker.scripts import key
from common.broker.submission import Bounds, Submission
from common.broker.worker_side import Entry, WorkerBroker
from common.model_file.gguf_header import GgufHeader
from common.protocol.card import ModelCard
from common.protocol.messages import SlotReport, decode_event
from tests.support.scripted import job

CARD = ModelCard.of("model", GgufHeader({}), 100)
SLOTS = [SlotReport()] * 2


class Fleet:
    def __init__(self, server, runner):
        self.redis = server.client
        self.run = runner.run
        self.gateway = GatewayBroker(connect_async(server.url))
        self.reader = self.gateway.new_reader()
        self.queue = rq.Queue(CARD.queue, connection=self.redis, serializer=JSONSerializer)

    def worker(self, name, lease=30.0):
        worker = WorkerBroker(self.redis, name, CARD, lease)
        worker.heartbeat(SLOTS, "")
        return worker

    def reserve(self, request_id, **options):
        return self.run(
            self.gateway.reserve(request_id, self.reader, CARD.name, RequestOptions(**options))
        )

    def submit(self, each, priority="interactive", max_ahead=1000):
        """Returns the seconds to wait if the queue is full, and else None."""
        submission = Submission.of([each], CARD, priority)
        no_room = self.run(self.gateway.enqueue(submission, Bounds(max_ahead)))
        return no_room and no_room.seconds

    def enqueue(self, *ids, priority="interactive", **options):
        for request_id in ids:
            assert self.reserve(request_id, **options) == "reserved"
            assert self.submit(job(request_id, logit_bias={5: 1.5}), priority) is None

    def watch(self, *ids, patience=30):
        cursors = [Cursor(request_id, self.reader, 0) for request_id in ids]
        return [seen.last_number for seen in self.run(self.gateway.watch(cursors, patience))[1]]

    def events(self, request_id):
        entries = self.redis.xrange(key("events", request_id))
        return [decode_event(fields[b"event"]) for _, fields in entries]

    def status(self, request_id):
        return self.run(self.gateway.status(request_id))


def commit(worker, request_id, *events, first=1, attempt=1):
    """Returns the requests that the worker must drop."""
    entries = [Entry.of(request_id, number, event) for number, event in enumerate(events, first)]
    return worker.commit(entries, {request_id: attempt}, SLOTS).to_cancel
