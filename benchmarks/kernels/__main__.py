"""Runs one case of the kernels' benchmark."""

import argparse
import os
from pathlib import Path

import benchmarks.kernels
from benchmarks.kernels import loading, passes, products, quality
from benchmarks.kernels.graph import own_kernels
from common.host.cores import usable_cores
from paceline.settings import flags
from paceline.settings.build_worker_config import worker_config
from paceline.settings.shared import CacheSettings
from paceline.settings.worker import WorkerSettings


def main() -> None:
    parser = argparse.ArgumentParser(
        description=benchmarks.kernels.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = own_kernels().instruction_sets
    parser.add_argument("case", choices=("products", "passes", "quality", "loading"))
    parser.add_argument("--isa", choices=names, default=names[0], help="the instruction set")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--types", nargs="+", choices=products.TYPES, default=products.TYPES)
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="leave out llama.cpp's kernels")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "docs/api.md")
    flags.add_flags(parser, WorkerSettings)
    options = parser.parse_args()
    settings = flags.resolve(WorkerSettings, options, os.environ)
    if options.case == "products":
        products.run(options.types, options.tokens, options.isa, settings.threads or usable_cores())
        return
    config = worker_config(settings, CacheSettings(cache_dir=None).cache).target
    choices = [options.isa] if options.alone else [options.isa, None]
    if options.case == "loading":
        loading.run(config, choices, options.rounds)
    elif options.case == "passes":
        passes.run(config, choices, options.tokens, options.contexts, options.rounds)
    else:
        quality.run(config, options.isa, options.text.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
