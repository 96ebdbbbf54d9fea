"""The acceptance rule: a draft token is accepted if it equals the target's own pick."""

from typing import NamedTuple

from common.protocol.messages import Declined, Failed, Logprob
from worker.backend.output_check import is_usable
from worker.backend.protocol import Logits
from worker.sampling.grammar import GrammarError
from worker.sampling.logprobs import logprob_of
from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken


class Verdict(NamedTuple):
    picks: list[int]  # the accepted draft tokens, and then one of the target's own
    logprobs: list[Logprob]  # if the job asks


def verify(slot: Slot, logits: Logits, draft: list[DraftToken]) -> Verdict | Failed:
    """Samples the target's token from each row of logits. The next row is valid only if the draft
    held that same token, so the reply never depends on what was drafted."""
    picks, logprobs = verdict = Verdict([], [])
    for row, drafted in zip(logits, [*draft, None], strict=False):
        try:
            picks.append(slot.sampler.pick(row, slot.tokens, picks))
        except ValueError as error:
            return _sampling_failure(error, row)
        if slot.job.logprobs is not None and picks[-1] not in slot.vocabulary.end_tokens:
            logprobs.append(logprob_of(picks[-1], row, slot.job.logprobs, slot.piece))
        if drafted is None or drafted.token != picks[-1]:
            break
    return verdict


def grammar_failure(error: BaseException) -> Failed:
    return Failed("invalid_grammar", f"The reply cannot follow its grammar: {error}")


def _sampling_failure(error: ValueError, row: Logits) -> Failed:
    """Blames the model only for its own logits, never for a request's grammar, bans or bias."""
    if not is_usable(row):
        return Declined("worker_error", "The model's logits for this request are not finite.")
    if isinstance(error, GrammarError):
        return grammar_failure(error)
    return Failed("worker_error", f"Cannot sample: {error}")
