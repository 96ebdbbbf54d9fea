"""Accept if equal: what a slot's rows of logits add to its reply."""

from typing import NamedTuple

from common.protocol.messages import Failed, Logprob
from worker.backend.protocol import Logits
from worker.sampling.grammar import GrammarError
from worker.sampling.logprobs import logprob_of
from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken


class Verdict(NamedTuple):
    picks: list[int]
    logprobs: list[Logprob]  # if the job asks


def verify(slot: Slot, rows: Logits, draft: list[DraftToken]) -> Verdict | Failed:
    """Each row gives the target's own token; the next row is valid only if the draft held that same
    token. So the reply never depends on what was drafted."""
    picks, logprobs = verdict = Verdict([], [])
    for row, guess in zip(rows, [*draft, None], strict=False):
        try:
            picks.append(slot.sampler.pick(row, slot.tokens, picks))
        except GrammarError as error:
            return grammar_failure(error)
        except ValueError as error:
            return Failed("worker_error", f"Cannot sample: {error}")
        if slot.job.logprobs is not None and picks[-1] not in slot.vocabulary.end_tokens:
            logprobs.append(logprob_of(picks[-1], row, slot.job.logprobs, slot.piece))
        if guess is None or guess.token != picks[-1]:
            break
    return verdict


def grammar_failure(error: BaseException) -> Failed:
    return Failed("invalid_grammar", f"The reply cannot follow its grammar: {error}")
