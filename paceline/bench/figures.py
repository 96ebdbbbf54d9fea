"""Turns timed replies into figures, and two servers' figures into a ratio with its spread."""

from collections.abc import Sequence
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
        """Tokens after each reply's first, and the seconds that they took."""
        tokens = sum(max((sample.tokens or 0) - 1, 0) for sample in self.samples)
        return tokens, sum(sample.decode_seconds for sample in self.samples)

    @property
    def total(self) -> tuple[float, float]:
        """All tokens, and the wall time, prompts included."""
        start = min(sample.sent_at for sample in self.samples)
        end = max(sample.ended_at for sample in self.samples)
        return sum(sample.tokens or 0 for sample in self.samples), end - start


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float | None  # the 90% interval, if there are rounds enough for one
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
    decode_ratio: Ratio | None
    total_ratio: Ratio | None


def summarize(server: str, rounds: Sequence[Round], baseline: Sequence[Round] | None) -> Figures:
    samples = [sample for turn in rounds for sample in turn.samples]
    first_tokens = [sample.first_token_seconds for sample in samples]
    gaps = [gap for sample in samples for gap in sample.gaps] or [0.0]
    proposed = sum(sample.proposed for sample in samples)
    decode, total = [turn.decode for turn in rounds], [turn.total for turn in rounds]
    return Figures(
        server=server,
        requests=len(samples),
        tokens=sum(sample.tokens or 0 for sample in samples),
        decode_tps=_rate(decode),
        total_tps=_rate(total),
        median_ttft_s=float(np.median(first_tokens)),
        p95_ttft_s=float(np.percentile(first_tokens, 95)),
        median_gap_s=float(np.median(gaps)),
        p99_gap_s=float(np.percentile(gaps, 99)),
        longest_gap_s=max(gaps),
        acceptance=sum(sample.accepted for sample in samples) / proposed if proposed else None,
        decode_ratio=paired_ratio(decode, [turn.decode for turn in baseline]) if baseline else None,
        total_ratio=paired_ratio(total, [turn.total for turn in baseline]) if baseline else None,
    )


def paired_ratio(
    ours: Sequence[tuple[float, float]], theirs: Sequence[tuple[float, float]]
) -> Ratio | None:
    """The ratio of two rates, each given as (tokens, seconds) by round. The interval is a
    bootstrap over whole rounds, so a prompt's difficulty and the host's drift cancel out."""
    pairs = np.array([(*a, *b) for a, b in zip(ours, theirs, strict=True) if all(a) and all(b)])
    if not len(pairs):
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
    return tokens / seconds if seconds else 0.0
