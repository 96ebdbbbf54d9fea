"""Measures the CPU that an idle `paceline up` and all its descendants use.

python -m benchmarks.idle_cpu PID
"""

import argparse
import time

import psutil


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the CPU use of an idle `paceline up`.")
    parser.add_argument("pid", type=int)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    root = psutil.Process(arguments.pid)
    before = {process: cpu_seconds(process) for process in [root, *root.children(recursive=True)]}
    time.sleep(arguments.seconds)
    shares = {p: (cpu_seconds(p) - start) / arguments.seconds for p, start in before.items()}
    for process, share in shares.items():
        print(f"{share:6.2%}  {process.name()} {' '.join(process.cmdline()[1:5])[:60]}")
    print(f"{sum(shares.values()):6.2%}  of one core in all")


if __name__ == "__main__":
    main()
