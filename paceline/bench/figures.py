"""Turns timed replies into figures, and two servers' figures into a ratio with an interval."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.bench.client import Sample

_RESAMPLES = 5000


@dataclass(frozen=True)
class Round:
    """One server's turn at one group of prompts."""

    samples: list[Sample]

    @property
    def decode(self) -> tuple[float, float]:
        """Tokens after each reply's first, and the seconds from its first token to its end."""
        tokens = sum(max((sample.tokens or 0) - 1, 0) for sample in self.samples)
        return tokens, sum(sample.seconds - sample.first_token_seconds for sample in self.samples)

    @property
    def first_tokens(self) -> tuple[float, float]:
        """The number of replies, and the sum of their times to first token."""
        return len(self.samples), sum(sample.first_token_seconds for sample in self.samples)

    @property
    def total(self) -> tuple[float, float]:
        """All generated tokens, and the wall time, prefill included."""
        start = min(sample.sent_at for sample in self.samples)
        end = max(sample.ended_at for sample in self.samples)
        return sum(sample.tokens or 0 for sample in self.samples), end - start


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float | None  # the 90% interval, if there are enough rounds
    high: float | None


@dataclass(frozen=True)
class Figures:
    server: str
    requests: int
    tokens: int
    decode_tps: float
    total_tps: float
    median_ttft_s: float
    p95_ttft_s: float
    median_gap_s: float
    p99_gap_s: float
    longest_gap_s: float
    acceptance: float | None
    # Over each server that was named before this one, by its name.
    decode_ratios: dict[str, Ratio | None]
    total_ratios: dict[str, Ratio | None]
    ttft_ratios: dict[str, Ratio | None]  # above 1 if its first tokens come sooner


def summarize(turns: Mapping[str, Sequence[Round]]) -> list[Figures]:
    """Returns each server's figures, with its ratios over the servers before it."""
    names = list(turns)
    return [
        _figures(name, turns[name], {other: turns[other] for other in names[:index]})
        for index, name in enumerate(names)
    ]


def _figures(
    server: str, rounds: Sequence[Round], earlier: Mapping[str, Sequence[Round]]
) -> Figures:
    def ratios(amount: Callable[[Round], tuple[float, float]]) -> dict[str, Ratio | None]:
        ours = list(map(amount, rounds))
        return {name: paired_ratio(ours, list(map(amount, each))) for name, each in earlier.items()}

    samples = [sample for turn in rounds for sample in turn.samples]
    first_tokens = [sample.first_token_seconds for sample in samples]
    gaps = [gap for sample in samples for gap in sample.gaps] or [0.0]
    proposed = sum(sample.proposed for sample in samples)
    return Figures(
        server=server,
        requests=len(samples),
        tokens=sum(sample.tokens or 0 for sample in samples),
        decode_tps=_rate([turn.decode for turn in rounds]),
        total_tps=_rate([turn.total for turn in rounds]),
        median_ttft_s=float(np.median(first_tokens)),
        p95_ttft_s=float(np.percentile(first_tokens, 95)),
        median_gap_s=float(np.median(gaps)),
        p99_gap_s=float(np.percentile(gaps, 99)),
        longest_gap_s=max(gaps),
        acceptance=sum(sample.accepted for sample in samples) / proposed if proposed else None,
        decode_ratios=ratios(lambda turn: turn.decode),
        total_ratios=ratios(lambda turn: turn.total),
        ttft_ratios=ratios(lambda turn: turn.first_tokens),
    )


def paired_ratio(
    ours: Sequence[tuple[float, float]], theirs: Sequence[tuple[float, float]]
) -> Ratio | None:
    """The ratio of two rates, each given as (tokens, seconds) by round. The interval is a
    bootstrap over whole rounds, so a prompt's difficulty and the host's drift cancel out."""
    pairs = np.array([(*a, *b) for a, b in zip(ours, theirs, strict=True) if a[0] and b[0]])
    if not (len(pairs) and _rate(ours) and _rate(theirs)):
        return None
    value = _rate(ours) / _rate(theirs)
    if len(pairs) < 3:
        return Ratio(value, None, None)
    picks = np.random.default_rng(0).integers(len(pairs), size=(_RESAMPLES, len(pairs)))
    our_tokens, our_seconds, their_tokens, their_seconds = pairs[picks].sum(axis=1).T
    low, high = np.percentile(our_tokens / our_seconds / (their_tokens / their_seconds), [5, 95])
    return Ratio(value, float(low), float(high))


def _rate(amounts: Sequence[tuple[float, float]]) -> float:
    tokens, seconds = map(sum, zip(*amounts, strict=True))
    return tokens / seconds if seconds > 0 else 0.0
