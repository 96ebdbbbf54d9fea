"""Each released message is decoded whole: encoding it again gives back every field."""

import json
import zlib

import msgspec

from common.broker.rq_records import read_job
from common.protocol.card import ModelCard
from common.protocol.drafts import pack, read_from_drafter, read_from_worker
from common.protocol.messages import WorkerReport, decode_event, encode
from tests.compatibility.release import without_additions
from tests.compatibility.snapshot import as_bytes, of_kind


def stored(release, prefix):
    values = of_kind(release.read("redis")["keys"], prefix).values()
    assert values
    return values


def assert_whole(decoded, released):
    assert without_additions(json.loads(encode(decoded)), released) == released


def test_jobs_of_both_versions(release):
    versions = set()
    for record in stored(release, "rq:job:"):
        data = as_bytes(record["data"])
        _, _, (job,), _ = json.loads(zlib.decompress(data))
        assert_whole(read_job(data), job)
        versions.add(job["version"])
    assert versions >= {1, 2}


def test_events(release):
    for stream in stored(release, "paceline:events:"):
        for entry in stream.values():
            assert_whole(decode_event(entry["event"]), json.loads(entry["event"]))


def test_worker_reports(release):
    for record in stored(release, "paceline:worker:"):
        report = msgspec.json.decode(record["report"], type=WorkerReport)
        assert_whole(report, json.loads(record["report"]))


def test_model_cards(release):
    for packed in map(as_bytes, stored(release, "paceline:card:")):
        _, again = ModelCard.unpack(packed).pack()
        released = msgspec.msgpack.decode(packed)
        assert without_additions(msgspec.msgpack.decode(again), released) == released


def without_trailing_fields(today, released):
    """A drafting message is an array, which may gain fields at its end, or in a map."""
    if isinstance(today, list) and isinstance(released, list):
        return list(map(without_trailing_fields, today, released))
    return without_additions(today, released)


def test_messages_between_workers_and_remote_drafters(release):
    for kind, text in release.read("drafts").items():
        read = read_from_worker if kind.startswith("letters") else read_from_drafter
        data = as_bytes(text)
        released, today = map(msgspec.msgpack.decode, (data, pack(read(data))))
        assert without_trailing_fields(today, released) == released, kind
