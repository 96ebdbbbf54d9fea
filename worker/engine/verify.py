"""The acceptance rule: a draft token is accepted if it equals the target's own pick."""

from typing import NamedTuple

import numpy as np

from common.protocol.messages import Declined, Failed, Logprob
from worker.backend.output_check import is_usable
from worker.backend.protocol import Logits
from worker.sampling.chain import as_row
from worker.sampling.grammar import GrammarError
from worker.sampling.logprobs import logprob_of
from worker.slots.slot import Slot
from worker.speculation.proposal import DraftToken

_NOT_FINITE = Declined("worker_error", "The model's logits for this request are not finite.")


class Verdict(NamedTuple):
    picks: list[int]  # the accepted draft tokens, and then one of the target's own
    logprobs: list[Logprob]  # if the job asks
    prompt_logprobs: list[Logprob] | None = None  # of the prompt's next tokens, if the job asks


def verify(slot: Slot, logits: Logits, draft: list[DraftToken]) -> Verdict | Failed:
    """Samples the target's token from each row of logits. The next row is valid only if the draft
    held that same token, so the reply never depends on what was drafted."""
    prompt_logprobs = None
    if slot.is_scoring:
        if not all(map(is_usable, logits)):
            return _NOT_FINITE
        prompt_logprobs, logits = _score_prompt(slot, logits)
    picks, logprobs, _ = verdict = Verdict([], [], prompt_logprobs)
    budget = slot.budget
    for row, drafted in zip(logits, [*draft, None], strict=False):
        forced = budget.forced if budget else ()
        if forced and not is_usable(row):
            return _NOT_FINITE
        try:
            picks.append(forced[0] if forced else slot.sampler.pick(row, slot.tokens, picks))
        except ValueError as error:
            return _sampling_failure(error, row)
        if slot.job.logprobs is not None:
            logprobs += _logprobs_of_last(slot, row, picks, is_forced=bool(forced))
        if drafted is None or drafted.token != picks[-1]:
            break
        if budget:
            budget = budget.after(slot.piece(picks[-1]))
    return verdict


def _logprobs_of_last(
    slot: Slot, row: Logits, picks: list[int], *, is_forced: bool
) -> list[Logprob]:
    """Returns the last pick's logprob. An end token has one only after a prompt's, since harnesses
    drop the last entry as the one that they had to generate."""
    job, (*before, token) = slot.job, picks
    if token in slot.vocabulary.end_tokens and not job.scores_prompt:
        return []
    if job.post_sampling_probs and is_forced:
        row = as_row(np.array([token]), np.zeros(1, np.float32), len(row))
    elif job.post_sampling_probs:
        row = slot.sampler.distribution(row, slot.tokens, before)
    top_n = job.logprobs or 0
    if job.post_sampling_probs:  # only tokens that could be picked are listed
        top_n = min(top_n, int(np.isfinite(row).sum()))
    return [logprob_of(token, row, top_n, slot.piece)]


def _score_prompt(slot: Slot, logits: Logits) -> tuple[list[Logprob], Logits]:
    """Returns the logprobs of the prompt's next tokens, and the rows that are left to sample."""
    prompt, vocabulary = slot.job.prompt, slot.vocabulary

    def piece(token: int) -> bytes:
        return vocabulary.spellings.get(token) or vocabulary.piece(token)

    # Nothing predicts the first token, so its entry gives only its text.
    scores = [] if slot.scored else [Logprob(prompt[0], piece(prompt[0]), 0.0, [])]
    tokens = prompt[max(slot.scored, 1) :][: len(logits)]
    for token, row in zip(tokens, logits, strict=False):
        scores.append(logprob_of(token, row, slot.job.logprobs or 0, piece))
    return scores, logits[len(tokens) :]


def grammar_failure(error: BaseException) -> Failed:
    return Failed("invalid_grammar", f"The reply cannot follow its grammar: {error}")


def _sampling_failure(error: ValueError, row: Logits) -> Failed:
    """Blames the model only for its own logits, never for a request's grammar, bans or bias."""
    if not is_usable(row):
        return _NOT_FINITE
    if isinstance(error, GrammarError):
        return grammar_failure(error)
    return Failed("worker_error", f"Cannot sample: {error}")
