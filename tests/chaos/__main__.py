"""A chaos run of any size and seed."""

import argparse
import asyncio
import sys
from pprint import pprint

from tests.chaos.run import run_chaos
from tests.conftest import SMALL, pull_model

parser = argparse.ArgumentParser(description="Run a fleet under random faults.")
parser.add_argument("--requests", type=int, default=2000)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--seed", type=int, default=1)
report = asyncio.run(run_chaos(pull_model(f"{SMALL}:Q8_0"), **vars(parser.parse_args())))
pprint(report)
sys.exit(bool(report.problems))
