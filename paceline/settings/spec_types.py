"""Reads llama-server's --spec-type, which here says what may draft beside n-gram lookup."""

from dataclasses import dataclass

from common.model_file.heads import BLOCK_KINDS, HeadKind

# In the order in which llama-server prefers them. As there, draft-dflash runs its whole family.
_HEAD_TYPES: dict[str, tuple[HeadKind, ...]] = {
    "draft-mtp": ("mtp", "gemma4"),
    "draft-dspark": ("dspark",),
    "draft-dflash": BLOCK_KINDS,
    "draft-dflash2": ("dflash2",),
    "draft-lilicorr": ("lilicorr",),
    "draft-eagle3": ("eagle3",),
}
_NAMES = ("auto", "none", "draft-simple", *_HEAD_TYPES)


@dataclass(frozen=True)
class SpecTypes:
    names: tuple[str, ...]  # none if speculation is off

    @classmethod
    def parse(cls, text: str) -> "SpecTypes":
        names: list[str] = []
        for name in map(str.strip, text.lower().split(",")):
            if name not in _NAMES and not name.startswith("ngram-"):
                raise ValueError(f"a list of {', '.join(_NAMES)} and the ngram types")
            names = [] if name == "none" else [*names, name]
        return cls(tuple(names))

    @property
    def asked_heads(self) -> list[str]:
        return [name for name in _HEAD_TYPES if name in self.names]

    @property
    def head_kinds(self) -> list[HeadKind]:
        """The kinds of head to look for, the best first."""
        names = _HEAD_TYPES if "auto" in self.names else self.asked_heads
        return list(dict.fromkeys(kind for name in names for kind in _HEAD_TYPES[name]))

    @property
    def wants_only_a_head(self) -> bool:
        return bool(self.asked_heads) and not {"auto", "draft-simple"}.intersection(self.names)
