"""A worker's settings, from a command line."""

import argparse

from paceline import flags
from paceline.foreign_flags import respelt
from paceline.settings import WorkerSettings


def parse(line):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser, WorkerSettings)
    return parser.parse_args(respelt(line.split()))


def settings(line="", **environment):
    return flags.resolve(WorkerSettings, parse(line), environment)
