"""What a worker is told to run. The flags and defaults behind this are in `paceline.settings`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from common.model_file.heads import HeadKind
from common.model_file.kinds import Pooling

Speculate = Literal["auto", "off"] | int
FlashAttention = Literal["auto", "on", "off"]

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
DEFAULT_CELLS = 8192  # where neither -c nor the fit says otherwise
DEFAULT_MARGIN = 2**30  # --fit-target
USUAL_ROLLBACK_STATES = 3  # where neither --rollback-states nor the fit says otherwise
_MAX_DRAFT_CHECKPOINTS = 4  # for each slot
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"  # in the names of their tensors


def expert_patterns(layers: int | None) -> list[str]:
    """Patterns for the names of the experts' tensors in the first layers, or for None in all."""
    return [EXPERTS] if layers is None else [rf"blk\.{n}{EXPERTS}" for n in range(layers)]


def draft_checkpoints(slots: int, rollback_states: int) -> int:
    """A recurrent draft model has checkpoints in place of the target's rollback states."""
    return slots * min(max(rollback_states, 1), _MAX_DRAFT_CHECKPOINTS)


@dataclass(frozen=True, kw_only=True)
class Placement:
    overrides: tuple[tuple[str, str], ...] = ()  # patterns of tensors' names, and their devices
    split_mode: str = "layer"
    main_gpu: int = 0
    is_mapped: bool = True
    is_locked: bool = False
    repacks: bool = True  # false for --no-repack


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """How a model embeds or reranks."""

    pooling: Pooling
    norm: int = 2  # --embd-normalize
    is_causal: bool | None = None  # --attention; None for the model's own
    # Whether an input may take several passes, which needs causal attention and last-token pooling.
    can_split: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    path: Path
    cells: int  # 0 for the target's trained length, and for a draft to have as many as the target
    sequences: int
    max_outputs: int
    batch_size: int
    micro_batch_size: int
    threads: int
    flash_attention: FlashAttention
    key_type: str
    value_type: str
    gpu_layers: int  # negative for all
    devices: tuple[str, ...] | None  # None for all, empty for the CPU alone
    tensor_split: tuple[float, ...] | None
    caches_prompts: bool = False  # it needs spare sequence ids, for the prompt cache
    shifts_cells: bool = False  # for --cache-reuse, if the model allows it
    swa_full: bool = False  # sliding-window layers get the whole pool, as `shifts_cells` needs too
    # Copies of a recurrent state, by which each sequence can take back so many drafted tokens.
    rollback_states: int = 0
    # States to return to where those do not reach, over all slots. A model with no rollback states
    # that has any has one for each slot at least.
    checkpoints: int = 0
    snapshots: int | None = None  # recurrent states for cached prompts; None for slots + 2
    batch_threads: int | None = None  # for a pass of several tokens, if not `threads`
    offloads_kv: bool = True
    placement: Placement = Placement()
    # RoPE fields of llama.cpp's context parameters, where they are not the model's own.
    rope: tuple[tuple[str, float], ...] = ()
    adapters: tuple[tuple[Path, float], ...] = ()  # LoRA files, with their scales
    # Whether the file's MTP layers are loaded too. Stored costs are keyed by this config's repr,
    # and those layers change no pass of the model's own.
    loads_mtp: bool = field(default=False, repr=False)
    # With this the model generates nothing, and `cells` is the length of its longest input.
    embedding: Embedding | None = field(default=None, repr=False)

    @property
    def is_stretched(self) -> bool:
        """Whether it has RoPE settings, which are given to go beyond the trained length."""
        return any(value > 0 for _, value in self.rope)

    @property
    def weights_placement(self) -> dict[str, Any]:
        """The fields that say where its weights go."""
        names = "gpu_layers", "devices", "tensor_split", "placement"
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """A trained head, which drafts from the target's hidden states."""

    kind: HeadKind
    # Its file, devices, threads and KV types. Its cells and sequences follow the target's. For MTP
    # layers in the target's own file this has the target's path, and the target has `loads_mtp`.
    model: ModelConfig


@dataclass(frozen=True, kw_only=True)
class ProjectorConfig:
    """The file with which the target sees images. It runs with the target's threads."""

    path: Path
    is_named: bool = True  # by --mmproj, so that a failure to load it is an error
    offloads: bool = True  # to the target's first GPU
    # For an image, if the projector scales their number to its size. None for the file's own.
    min_tokens: int | None = None
    max_tokens: int | None = None
    cache_bytes: int = 0  # for encoded tiles


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """What the flags leave for the fit to choose."""

    context: bool = False  # -c
    layers: bool = False  # -ngl
    experts: bool = False  # -ncmoe
    split: bool = False  # -ts
    draft: bool = False  # -devd
    head: bool = False  # -md none
    rollback_states: bool = False  # --rollback-states
    snapshots: bool = False  # --state-snapshots
    min_cells: int | None = None  # --fit-ctx


@dataclass(frozen=True, kw_only=True)
class Caching:
    is_on: bool = False
    host_bytes: float | None = 0  # None for a share of the free memory
    min_reused_chunk: int = 0  # --cache-reuse, in tokens; 0 turns it off


@dataclass(frozen=True, kw_only=True)
class Drafting:
    """The bounds on a slot's draft in one step. Drafting nothing is always within them."""

    max_length: int  # --draft-max
    min_length: int = 0  # --draft-min
    min_confidence: float = 0.0  # --draft-p-min
    is_fixed: bool = False  # draft all that they allow, whether or not it pays

    def match_drafters(self, caching: Caching, *, has_model: bool) -> list[str]:
        """Names the drafters that match n-grams for every request. A fixed length is for comparing
        with other servers, so it has no recall, and a draft model or a head gets no help."""
        if self.is_fixed:
            return [] if has_model else ["lookup"]
        return ["lookup", "recall"] if caching.is_on else ["lookup"]


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """All in seconds."""

    lease: float  # with no heartbeat, until the fleet takes over a worker's requests
    stall: float  # with no step finished, until a worker gives up its requests and exits
    drain: float  # after SIGTERM, until it hands over the requests that are still running


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    model_name: str
    aliases: tuple[str, ...] = ()
    target: ModelConfig
    draft: ModelConfig | None
    drafting: Drafting | None  # None for no speculation
    caching: Caching
    costs_folder: Path
    head: HeadConfig | None = None  # never beside `draft`
    projector: ProjectorConfig | None = None
    fitting: Fitting = Fitting()
    chat_template: str | None = None  # in place of the model's own

    @property
    def drafter(self) -> ModelConfig | None:
        """The draft model or the head."""
        return self.head.model if self.head else self.draft

    @property
    def has_own_head(self) -> bool:
        """Whether its head is in the target's file."""
        return self.head is not None and self.head.model.path == self.target.path

    def with_drafter(self, **changes: Any) -> "WorkerConfig":
        """Changes fields of the draft model or the head, if there is one."""
        head = self.head and replace(self.head, model=replace(self.head.model, **changes))
        return replace(self, head=head, draft=self.draft and replace(self.draft, **changes))

    def without_drafter(self) -> "WorkerConfig":
        return replace(self, target=replace(self.target, loads_mtp=False), draft=None, head=None)


def default_cache_bytes(spare_bytes: float) -> int:
    """Returns the size of the prompt cache's host tier under `--cache-ram auto`."""
    return int(min(max(spare_bytes, 0) / 4, 8 * 2**30))
