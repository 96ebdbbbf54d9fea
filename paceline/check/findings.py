"""Judges a loaded target and draft model: where they are, what they compute, and what they take."""

from collections.abc import Iterator, Mapping

import numpy as np

from paceline.check.random_models import FIRST_WORD
from paceline.check.results import Finding
from worker.backend.llama.devices import HOST
from worker.backend.llama.footprint import COPIED, MAPPED, REPACKED, Bytes
from worker.backend.memory_plan import MIB, Plan
from worker.backend.protocol import Logits, Model, Span

Sizes = Mapping[str, Mapping[str, Bytes]]  # by role and device

_WEIGHTS = [MAPPED, COPIED, REPACKED]
_PROMPT, _DRAFT, _REPLY = (list(range(FIRST_WORD + n, FIRST_WORD + n + 4)) for n in (0, 50, 100))
# Kernels round differently. Their error may be this share of what a wrong context does to logits.
_TOLERANCE = 0.33
_PLAN_TOLERANCE = 0.05


def probe(model: Model, *, with_draft: bool = False, rolls_back: bool = True) -> Logits:
    """Returns the logits of a fixed reply to a fixed prompt, perhaps after a rejected draft."""
    model.decode([Span(0, 0, _PROMPT, 1)])
    position = len(_PROMPT)
    if with_draft:
        model.decode([Span(0, position, _DRAFT, len(_DRAFT))])
        if rolls_back:
            model.memory.truncate(0, position)
        else:
            position += len(_DRAFT)
    logits = model.decode([Span(0, position, _REPLY, len(_REPLY))]).copy()
    model.memory.truncate(0, 0)
    return logits


def check_logits(model: Model, on_cpu: Logits) -> Iterator[Finding]:
    """Compares logits with the CPU's, and with those after a rollback. The yardstick is how far
    they move when the rejected draft stays in the context."""
    plain = probe(model)
    yardstick = np.linalg.norm(probe(model, with_draft=True, rolls_back=False) - plain)
    for name, subject, logits in (
        ("logits", "from llama.cpp's on the CPU", on_cpu),
        ("rollback", "after a rejected draft", probe(model, with_draft=True)),
    ):
        share = np.linalg.norm(logits - plain) / yardstick
        detail = f"logits differ {subject} by {share:.0%} of what keeping that draft would do"
        yield Finding(name, bool(share < _TOLERANCE), detail)


def check_placement(plan: Plan, allocated: Sizes, unused_gpus: str | None) -> Finding:
    if unused_gpus:
        return Finding("placement", False, unused_gpus)
    planned, actual = (_holders(sizes) for sizes in (plan.sizes, allocated))
    detail = "; ".join(f"the {role}'s weights: {', '.join(actual[role])}" for role in actual)
    if planned != actual:
        detail += f"; but the plan has {planned}"
    return Finding("placement", planned == actual, detail)


def _holders(sizes: Sizes) -> dict[str, list[str]]:
    return {
        role: sorted(device for device, parts in by_device.items() if parts[_WEIGHTS].any())
        for role, by_device in sizes.items()
    }


def check_memory(plan: Plan, allocated: Sizes, taken: Mapping[str, int]) -> Iterator[Finding]:
    """Compares each device's plan with llama.cpp's buffers, and with `taken`, the fall in the free
    memory that a GPU reports. That includes a driver's scratch space, which the reserve is for."""
    for device, with_reserve in sorted(plan.needed.items()):
        planned, actual = (
            sum(int(each[device].sum()) for each in sizes.values() if device in each)
            for sizes in (plan.sizes, allocated)
        )
        has_passed = abs(planned - actual) <= _PLAN_TOLERANCE * actual
        detail = f"{planned / MIB:,.0f} MiB planned, and {actual / MIB:,.0f} allocated"
        if device != HOST and taken.get(device):
            has_passed &= taken[device] <= with_reserve
            detail += (
                f"; its free memory fell by {taken[device] / MIB:,.0f}, "
                f"of {with_reserve / MIB:,.0f} with the reserve"
            )
        yield Finding(f"plan, {device}", has_passed, detail)
