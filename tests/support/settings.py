"""A worker's settings, from a command line."""

import argparse

from paceline.settings import WorkerSettings, flags
from paceline.settings.llama_server_flags import normalize_spellings


def parse(line):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser, WorkerSettings)
    return parser.parse_args(normalize_spellings(line.split()))


def settings(line="", **environment):
    return flags.resolve(WorkerSettings, parse(line), environment)
