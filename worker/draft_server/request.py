"""A request while a draft server holds it."""

from common.protocol.drafts import Open, Progress, unpack_chances
from worker.backend.protocol import Logits
from worker.draft_server.sequences import TreeSequences
from worker.draft_server.tree import BRANCHES, Path, Tree
from worker.sampling.sampler import Sampler
from worker.speculation.pairing import within_vocabulary


class DraftRequest:
    def __init__(
        self, worker: str, opening: Open, sequences: TreeSequences, shared_ids: int, now: float
    ) -> None:
        self.worker = worker
        self.handle = opening.handle
        self.tree = Tree(opening.tokens)
        self.sequences = sequences
        self.shared_ids = shared_ids  # vocabularies of a pair may differ by padding
        self.may_cache = opening.scope is not None
        self.opened_at = self.heard_at = now
        self.due_at = now  # for draft tokens to be in time for the worker's next step
        self.has_sent = False  # any draft tokens since the last update
        self._sampler = Sampler(opening.sampling, opening.prompt_length)

    @property
    def length(self) -> int:
        return len(self.tree.context)

    def can_apply(self, update: Progress) -> bool:
        """Returns whether an update continues the context. If it does not, a message was lost."""
        return update.start == self.length and len(update.draft) == len(update.chances)

    def apply(self, update: Progress, due_ms: int, longest_draft: int, now: float) -> None:
        self.heard_at, self.due_at = now, now + due_ms / 1000
        self.tree.extend(update.tokens)
        self.sequences.extend(within_vocabulary(update.tokens, self.shared_ids))
        chances = unpack_chances(update.chances)
        self.tree.expect(update.draft[:longest_draft], chances, min(update.wanted, longest_draft))
        self.has_sent = False

    def rank(self, path: Path, logits: Logits) -> None:
        """Adds to the tree the likeliest tokens after each of a path's last `len(logits)`."""
        for depth, row in enumerate(logits, len(path) + 1 - len(logits)):
            before = path[:depth]
            ranking = self._sampler.top_drafts(
                row[: self.shared_ids], self.tree.context, before, BRANCHES
            )
            self.tree.add(before, ranking)
