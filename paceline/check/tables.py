"""Prints a check's report for people."""

import statistics

from rich import box
from rich.console import Console
from rich.table import Table

from paceline.check.results import SLOT_COUNTS, Inspection, Report


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False)
    inspection, stops = report.inspection, report.race.stop_seconds
    console.print(f"Random weights of size {report.size}, on {', '.join(inspection.hardware)}")
    findings = _table("check", "result", "detail", justifies=False)
    for finding in report.findings:
        findings.add_row(finding.name, "ok" if finding.has_passed else "FAILED", finding.detail)
    console.print(findings, _curves(inspection))
    if costs := inspection.device_costs:
        console.print(
            f"Each of those passes has a new shape. A repeated one saves the target "
            f"{_ms(costs.replay_saving)} ms, after {_ms(costs.capture_seconds)} ms to capture it."
        )
    console.print(_steps(inspection), _speeds(report))
    console.print(
        f"* Simulated: the draft model is right with probability {report.draft_accuracy:g}, "
        "whatever the text. A real pair will differ."
    )
    if all(speed.server == "Paceline" for speed in report.race.speeds):
        console.print("No llama-server was timed: `make llama-server` builds the pinned one.")
    if stops:
        console.print(
            f"Stop to a free slot: {_ms(statistics.median(stops))} ms in the median of "
            f"{len(stops)} trials, and {_ms(max(stops))} ms at most."
        )


def _table(first: str, *others: str, justifies: bool = True) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for name in others:
        table.add_column(name, justify="right" if justifies else "left")
    return table


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 1}f}"


def _curves(inspection: Inspection) -> Table:
    curves = inspection.pass_seconds
    table = _table("tokens in a pass", *(f"{role}, ms" for role in curves))
    for size in sorted({size for curve in curves.values() for size in curve}):
        table.add_row(str(size), *(_ms(c[size]) if size in c else "" for c in curves.values()))
    return table


def _steps(inspection: Inspection) -> Table:
    table = _table("busy slots", "step*, ms", "outside the passes, ms", "host's share")
    for step in inspection.steps:
        share = f"{step.host_seconds / step.seconds:.1%}"
        table.add_row(str(step.slots), _ms(step.seconds), _ms(step.host_seconds), share)
    return table


def _speeds(report: Report) -> Table:
    table = _table("tokens/s, by busy slots", *map(str, SLOT_COUNTS))
    rows: dict[str, list[str]] = {}
    for speed in report.race.speeds:
        label = f"{speed.server}, {'drafting*' if speed.drafts else 'no draft'}"
        rows.setdefault(label, []).append(f"{speed.tokens_per_second:,.1f}")
    for label, cells in rows.items():
        table.add_row(label, *cells)
    return table
