"""Records a pair's replies to a workload, the draft model's tokens, and both cost curves."""

import argparse
import math
import os
from contextlib import closing
from pathlib import Path

import msgspec

from paceline.bench.workload import read_workload
from paceline.pair.recording import Recorder, jobs_for
from paceline.settings import flags
from paceline.settings.build_worker_config import worker_config
from paceline.settings.shared import CacheSettings
from paceline.settings.worker import WorkerSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--workload", type=Path)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temp", type=float, default=0.0)
    flags.add_flags(parser, WorkerSettings)
    arguments = parser.parse_args()
    settings = flags.resolve(WorkerSettings, arguments, os.environ)
    config = worker_config(settings, CacheSettings(cache_dir=None).cache)
    if config.draft is None:
        parser.error("a recording needs a draft model: add -md")

    jobs = jobs_for(config, read_workload(arguments.workload), arguments.max_tokens, arguments.temp)
    with closing(Recorder(config, jobs, math.inf)) as recorder:
        recorder.add_draft("draft", config.draft)
    arguments.output.write_bytes(msgspec.json.encode(recorder.recording("draft")))


if __name__ == "__main__":
    main()
