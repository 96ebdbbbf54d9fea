"""Turns timed replies into figures, and two servers' figures into a ratio with its spread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.bench.client import Sample

_RESAMPLES = 5000

_Amounts = Mapping[str, Sequence[tuple[float, float]]]  # by server and round: tokens and seconds


@dataclass(frozen=True)
class Round:
    """One server's turn at one group of prompts."""

    samples: list[Sample]

    def decode(self, baseline: "Round") -> tuple[float, float]:
        """Tokens after each reply's first, and the replies' seconds less the baseline's time to
        their first token. So a draft's reading of the prompt counts, wherever a server does it."""
        tokens = sum(max((sample.tokens or 0) - 1, 0) for sample in self.samples)
        reading = sum(sample.first_token_seconds for sample in baseline.samples)
        return tokens, sum(sample.seconds for sample in self.samples) - reading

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
    # Over each server that was named before this one, by its name.
    decode_ratios: dict[str, Ratio | None]
    total_ratios: dict[str, Ratio | None]


def summarize(turns: Mapping[str, Sequence[Round]]) -> list[Figures]:
    """Takes each server's rounds. The first server is the baseline."""
    names = list(turns)
    decode = {
        name: [ours.decode(first) for ours, first in zip(rounds, turns[names[0]], strict=True)]
        for name, rounds in turns.items()
    }
    total = {name: [turn.total for turn in rounds] for name, rounds in turns.items()}
    return [
        _figures(name, turns[name], decode, total, names[:index])
        for index, name in enumerate(names)
    ]


def _figures(
    server: str, rounds: Sequence[Round], decode: _Amounts, total: _Amounts, earlier: list[str]
) -> Figures:
    samples = [sample for turn in rounds for sample in turn.samples]
    first_tokens = [sample.first_token_seconds for sample in samples]
    gaps = [gap for sample in samples for gap in sample.gaps] or [0.0]
    proposed = sum(sample.proposed for sample in samples)
    return Figures(
        server=server,
        requests=len(samples),
        tokens=sum(sample.tokens or 0 for sample in samples),
        decode_tps=_rate(decode[server]),
        total_tps=_rate(total[server]),
        median_ttft_s=float(np.median(first_tokens)),
        p95_ttft_s=float(np.percentile(first_tokens, 95)),
        median_gap_s=float(np.median(gaps)),
        p99_gap_s=float(np.percentile(gaps, 99)),
        longest_gap_s=max(gaps),
        acceptance=sum(sample.accepted for sample in samples) / proposed if proposed else None,
        decode_ratios={name: paired_ratio(decode[server], decode[name]) for name in earlier},
        total_ratios={name: paired_ratio(total[server], total[name]) for name in earlier},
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
