"""A request while a remote drafter holds it."""

from common.protocol.drafts import Open, Progress, unpack_chances
from worker.backend.protocol import Logits
from worker.draft_server.lanes import Lanes
from worker.draft_server.tree import BRANCHES, Path, Tree
from worker.sampling.sampler import Sampler
from worker.speculation.pairing import within_vocabulary


class DraftRequest:
    def __init__(self, worker: str, note: Open, lanes: Lanes, shared_ids: int, now: float) -> None:
        self.worker = worker
        self.handle = note.handle
        self.tree = Tree(note.tokens)
        self.lanes = lanes
        self.shared_ids = shared_ids  # vocabularies of a pair may differ by padding
        self.is_cached = note.scope is not None
        self.opened_at = self.heard_at = now
        self.due_at = now  # for guesses to be in time for the worker's next step
        self.has_answered = False  # since the last note
        self._sampler = Sampler(note.sampling, note.prompt_length)

    @property
    def length(self) -> int:
        return len(self.tree.text)

    def can_take(self, note: Progress) -> bool:
        """If not, a letter was lost."""
        return note.start == self.length and len(note.line) == len(note.chances)

    def take(self, note: Progress, due_ms: int, longest_line: int, now: float) -> None:
        self.heard_at, self.due_at = now, now + due_ms / 1000
        self.tree.extend(note.tokens)
        self.lanes.extend(within_vocabulary(note.tokens, self.shared_ids))
        chances = unpack_chances(note.chances)
        self.tree.expect(note.line[:longest_line], chances, min(note.wanted, longest_line))
        self.has_answered = False

    def rank(self, path: Path, logits: Logits) -> None:
        """Takes the logits after each of a path's last tokens."""
        for depth, row in enumerate(logits, len(path) + 1 - len(logits)):
            before = path[:depth]
            ranking = self._sampler.rank(row[: self.shared_ids], self.tree.text, before, BRANCHES)
            self.tree.add(before, ranking)
