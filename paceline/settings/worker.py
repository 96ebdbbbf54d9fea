"""The settings of a worker, of a drafter, and of `up`'s own."""

from dataclasses import dataclass
from pathlib import Path

from common.errors import SetupError
from common.protocol.defaults import STALL_SECONDS, WORKER_LEASE_SECONDS
from paceline.settings import values
from paceline.settings.flags import setting
from paceline.settings.model import DeviceSettings, TuningSettings, kv_type, layers, thread_count
from paceline.settings.values import count, fraction, not_empty, number, switch, word_or
from worker.config import Speculate

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"

_LONGEST_DRAFT = 64


def _slots(text: str) -> int:
    return number(int, 1, 256)("4" if text == "-1" else text)  # llama-server's "choose"


def _speculates(text: str) -> bool:
    kinds = text.lower().split(",")
    if not all(kind in ("none", "draft-simple") or kind.startswith("ngram-") for kind in kinds):
        raise ValueError("none, draft-simple or an ngram type, since Paceline lacks the others")
    return kinds != ["none"]


@dataclass(frozen=True)
class WorkerSettings(TuningSettings):
    """A worker."""

    draft_model: str | None = setting(
        "-md --model-draft --spec-draft-model",
        "REF",
        not_empty,
        None,
        "the draft model, in the forms of -m; or auto, or none",
    )
    draft_repository: str | None = setting(
        "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "OWNER/REPO[:QUANT]",
        not_empty,
        None,
        "the same on Hugging Face",
    )
    alias: str | None = setting(
        "-a --alias", "NAME", not_empty, None, "the model's name in the API"
    )
    chat_template_file: Path | None = setting(
        "--chat-template-file",
        "FILE",
        values.path,
        None,
        "a Jinja template, in place of the model's",
    )
    cells: int = setting(
        "-c --ctx-size",
        "N",
        count,
        "8192",
        "KV cells that all slots share; 0 for the model's trained length",
    )
    draft_cells: int = setting(
        "-cd --ctx-size-draft",
        "N",
        count,
        "0",
        "the draft's KV cells, which longer requests go without; 0 for as many as -c",
    )
    no_cache: bool = setting(
        "--no-cache-prompt",
        None,
        switch,
        "false",
        "keep no prompt after its request",
        negations="--cache-prompt",
    )
    cache_ram: int | None = setting(
        "-cram --cache-ram",
        "MIB",
        word_or({"auto": None}, number(int, -1, 2**31 - 1)),
        "auto",
        "host memory for prompts that the pool has no room for; -1 for no limit; auto is a quarter "
        "of what is free, up to 8192",
    )
    cache_reuse: int = setting(
        "--cache-reuse",
        "N",
        count,
        "0",
        "after a deletion or an edit, move cached chunks of N tokens or more, which is approximate",
    )
    slots: int = setting("-np --parallel", "N", _slots, "4", "slots per worker")
    speculate: Speculate = setting(
        "--speculate",
        "auto|off|N",
        word_or({"auto": "auto", "off": "off", "0": "off"}, number(int, 1, _LONGEST_DRAFT)),
        "auto",
        "draft as much as pays, not at all, or N tokens a step",
    )
    spec_type: bool = setting(
        "--spec-type",
        "TYPE",
        _speculates,
        "draft-simple",
        "none turns speculation off; draft-simple and the ngram types leave it to the planner",
    )
    draft_max: int = setting(
        "--draft-max --spec-draft-n-max --draft --draft-n",
        "N",
        number(int, 0, _LONGEST_DRAFT),
        "16",
        "the longest draft under auto",
    )
    draft_min: int = setting(
        "--draft-min --spec-draft-n-min --draft-n-min",
        "N",
        number(int, 0, _LONGEST_DRAFT),
        "0",
        "a shorter draft is not verified",
    )
    draft_p_min: float = setting(
        "--draft-p-min --spec-draft-p-min",
        "P",
        fraction,
        "0",
        "a draft ends before a token that its drafter is less sure of",
    )
    draft_key_type: str | None = setting(
        "-ctkd --cache-type-k-draft --spec-draft-type-k",
        "TYPE",
        kv_type,
        None,
        "the draft's K cache; else as -ctk",
    )
    draft_value_type: str | None = setting(
        "-ctvd --cache-type-v-draft --spec-draft-type-v",
        "TYPE",
        kv_type,
        None,
        "the draft's V cache; else as -ctv",
    )
    draft_gpu_layers: int = setting(
        "-ngld --n-gpu-layers-draft --gpu-layers-draft --spec-draft-ngl",
        "N",
        layers,
        "all",
        "the draft's layers on the GPU",
    )
    draft_devices: tuple[str, ...] | None = setting(
        "-devd --device-draft --spec-draft-device",
        "A,B",
        values.devices,
        None,
        "the draft's GPUs, or none; else as -dev",
    )
    draft_threads: int | None = setting(
        "-td --threads-draft --spec-draft-threads",
        "N",
        thread_count,
        None,
        "the draft's CPU threads; else as -t",
    )
    draft_cpu_moe: bool = setting(
        "-cmoed --cpu-moe-draft --spec-draft-cpu-moe", None, switch, "false", "-cmoe for the draft"
    )
    draft_cpu_moe_layers: int = setting(
        "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe",
        "N",
        number(int, 0, 1000),
        "0",
        "-ncmoe for the draft",
    )
    draft_overrides: tuple[tuple[str, str], ...] | None = setting(
        "-otd --override-tensor-draft --spec-draft-override-tensor",
        "PATTERN=DEVICE",
        values.overrides,
        None,
        "-ot for the draft",
        is_repeatable=True,
    )
    lease: float = setting(
        "--lease",
        "SECONDS",
        number(float, 0.2, 60),
        str(WORKER_LEASE_SECONDS),
        "a worker that Redis has not heard from for this long loses its requests",
    )
    stall_timeout: float = setting(
        "--stall-timeout",
        "SECONDS",
        number(float, 0.1),
        str(STALL_SECONDS),
        "a worker gives up and exits if a step takes this long, and 10 times its longest so far",
    )

    @property
    def draft_reference(self) -> str | None:
        if self.draft_repository and self.draft_model:
            raise SetupError("-md and -hfd both name a draft model: give one")
        given = f"hf://{self.draft_repository}" if self.draft_repository else self.draft_model
        if given is None:
            return None if self.reference else DEFAULT_DRAFT
        return {"none": None, "auto": "auto"}.get(given.lower(), given)


@dataclass(frozen=True)
class DrafterSettings(DeviceSettings):
    """A drafter."""

    cells: int = setting(
        "-c --ctx-size",
        "N",
        count,
        "8192",
        "KV cells that all its requests share; 0 for the model's trained length",
    )
    slots: int = setting(
        "-np --parallel", "N", number(int, 1, 128), "8", "requests that it drafts for at once"
    )


@dataclass(frozen=True)
class UpSettings:
    """`up`."""

    workers: int = setting("--workers", "N", number(int, 1, 256), "1", "workers to start")
    share_redis: tuple[str | None, int] | None = setting(
        "--share-redis",
        "HOST:PORT",
        values.shared_address,
        None,
        "let other machines join, under a generated password; with no value, at this machine's "
        "address on the local network and port 6379",
        bare="auto",
    )
