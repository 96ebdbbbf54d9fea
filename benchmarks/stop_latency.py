"""Measures the time from Stop to a free slot, against a running Paceline.

python -m benchmarks.stop_latency http://127.0.0.1:8080
"""

import argparse
import asyncio
import statistics

import httpx2

from paceline.bench.stop import PROMPTS, trial


async def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the time from Stop to a free slot.")
    parser.add_argument("url")
    parser.add_argument("--trials", type=int, default=30)
    arguments = parser.parse_args()
    async with httpx2.AsyncClient(base_url=arguments.url, timeout=120) as http:
        for phase in PROMPTS:
            trials = [await trial(http, phase) for _ in range(arguments.trials)]
            within = sum(latency <= step + 0.010 for latency, step, _ in trials)
            print(f"{phase}: {within} of {len(trials)} within one step plus 10 ms")
            names = ("Stop to free slot", "step under way", "past the step's end")
            for name, values in zip(names, zip(*trials, strict=True), strict=True):
                middle, most = 1000 * statistics.median(values), 1000 * max(values)
                print(f"  {name:20} median {middle:7.1f} ms, longest {most:7.1f} ms")


if __name__ == "__main__":
    asyncio.run(main())
