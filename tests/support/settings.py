"""A worker's settings, from a command line."""

import argparse

from paceline.settings import WorkerSettings, flags
from paceline.settings.foreign_flags import respelt


def parse(line):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser, WorkerSettings)
    return parser.parse_args(respelt(line.split()))


def settings(line="", **environment):
    return flags.resolve(WorkerSettings, parse(line), environment)
