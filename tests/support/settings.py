"""A worker's settings, from a command line."""

import argparse

from paceline.settings import flags
from paceline.settings.llama_server_flags import normalize_spellings
from paceline.settings.worker import WorkerSettings


def parse(line):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser, WorkerSettings)
    return parser.parse_args(normalize_spellings(line.split()))


def settings(line="", **environment):
    return flags.resolve(WorkerSettings, parse(line), environment)
