"""Declares the settings of `worker`, `drafter` and `up`. `build_worker_config` applies them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from common.errors import SetupError
from common.protocol.defaults import STALL_SECONDS, WORKER_LEASE_SECONDS
from paceline.settings import values
from paceline.settings.embedding import EmbeddingSettings
from paceline.settings.flags import setting, switch
from paceline.settings.model import DeviceSettings, VisionSettings, kv_type, layers, thread_count
from paceline.settings.spec_types import SpecTypes
from paceline.settings.values import count, fraction, not_empty, number, word_or
from worker.config import DEFAULT_CELLS, DEFAULT_MARGIN, Speculate

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"

_LONGEST_DRAFT = 64


def _slots(text: str) -> int:
    return number(int, 1, 256)("4" if text == "-1" else text)  # -1 is llama-server's auto


def _margins(text: str) -> tuple[int, ...]:
    with suppress(ValueError):
        return tuple(count(part) * 2**20 for part in re.split("[,/]", text))
    raise ValueError("MiB, such as 1024 or 2048,512")


@dataclass(frozen=True)
class WorkerSettings(EmbeddingSettings, VisionSettings):
    """A worker."""

    draft_model: str | None = setting(
        "-md --model-draft --spec-draft-model",
        "REF",
        not_empty,
        "a draft model or a trained head, in the forms of -m; auto to find one, or none for "
        "neither. By default the model's own head, or its repository's. All flags for the draft "
        "model but -cd apply to a head too",
    )
    draft_repository: str | None = setting(
        "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
        "OWNER/REPO[:QUANT]",
        not_empty,
        "a draft model or a head on Hugging Face, in place of -md",
    )
    alias: str | None = setting(
        "-a --alias",
        "NAME,NAME",
        not_empty,
        "the model's name in the API, and any others that reach it",
    )
    chat_template: str | None = setting(
        "--chat-template",
        "TEMPLATE",
        not_empty,
        "Jinja text, or a name such as chatml, in place of the model's template",
    )
    chat_template_file: Path | None = setting(
        "--chat-template-file", "FILE", values.path, "a Jinja template, in place of the model's"
    )
    cells: int | None = setting(
        "-c --ctx-size",
        "N",
        word_or({"auto": None}, count),
        "KV cells that all slots share; 0 for the model's trained length; auto follows the model "
        "and the free memory",
        default="auto",
    )
    fits: bool = setting(
        "-fit --fit",
        "on|off",
        values.boolean,
        "choose the context and the placement for the free memory, where no flag gives them; with "
        f"off they are {DEFAULT_CELLS} cells and all layers on the GPU",
        default="on",
        bare="on",
    )
    fit_margins: tuple[int, ...] = setting(
        "-fitt --fit-target",
        "MIB,MIB",
        _margins,
        "the memory to leave free: one figure for all devices, or one for each GPU",
        default=str(DEFAULT_MARGIN // 2**20),
    )
    fit_cells: int | None = setting(
        "-fitc --fit-ctx",
        "N",
        word_or({"auto": None}, values.size),
        "the least context that the fit may choose; weights go to the CPU to make room for it. "
        f"auto is {DEFAULT_CELLS}, or 32768 where moving experts is enough",
        default="auto",
    )
    draft_cells: int = setting(
        "-cd --ctx-size-draft",
        "N",
        count,
        "the draft model's KV cells; a longer request runs without it. 0 for as many as -c",
        default="0",
    )
    no_cache: bool = switch(
        "--no-cache-prompt",
        "turn off the prompt cache, and lookup in other requests' replies",
        negations="--cache-prompt",
    )
    cache_ram: int | None = setting(
        "-cram --cache-ram",
        "MIB",
        word_or({"auto": None}, number(int, -1, 2**31 - 1)),
        "host memory for cached prompts that the KV pool has no room for; -1 for no limit; auto is "
        "a quarter of what is free, up to 8192",
        default="auto",
    )
    state_snapshots: int | None = setting(
        "--state-snapshots",
        "N",
        word_or({"auto": None}, number(int, 0, 256)),
        "states of cached prompts that a recurrent or hybrid model keeps in its pool; auto follows "
        "the free memory, up to two more than -np",
        default="auto",
    )
    cache_reuse: int = setting(
        "--cache-reuse",
        "N",
        count,
        "after a deletion or an edit, shift cached chunks of N tokens or more; this is approximate",
        default="0",
    )
    slots: int = setting("-np --parallel", "N", _slots, "slots per worker", default="4")
    speculate: Speculate = setting(
        "--speculate",
        "auto|off|N",
        word_or({"auto": "auto", "off": "off", "0": "off"}, number(int, 1, _LONGEST_DRAFT)),
        "auto lets the planner choose the draft length, and N fixes it",
        default="auto",
    )
    spec_type: SpecTypes = setting(
        "--spec-type",
        "TYPE,TYPE",
        SpecTypes.parse,
        "the trained heads to look for: draft-mtp, draft-eagle3, draft-dflash, draft-dspark, "
        "draft-dflash2 or draft-lilicorr; auto for any, and draft-simple or an ngram type for no "
        "head. none turns speculation off",
        default="auto",
        is_repeatable=True,
    )
    draft_max: int = setting(
        "--draft-max --spec-draft-n-max --draft --draft-n",
        "N",
        number(int, 0, _LONGEST_DRAFT),
        "the longest draft under auto",
        default="16",
    )
    rollback_states: int | None = setting(
        "--rollback-states",
        "N",
        word_or({"auto": None}, number(int, 0, _LONGEST_DRAFT)),
        "the longest draft that a recurrent or hybrid model can take back with no further pass; "
        "each token costs a state in every slot. auto follows the free memory",
        default="auto",
    )
    draft_min: int = setting(
        "--draft-min --spec-draft-n-min --draft-n-min",
        "N",
        number(int, 0, _LONGEST_DRAFT),
        "the shortest draft that is verified",
        default="0",
    )
    draft_p_min: float = setting(
        "--draft-p-min --spec-draft-p-min",
        "P",
        fraction,
        "end a draft before a token whose confidence is below P",
        default="0",
    )
    draft_key_type: str | None = setting(
        "-ctkd --cache-type-k-draft --spec-draft-type-k",
        "TYPE",
        kv_type,
        "the draft model's K cache type; by default as -ctk",
    )
    draft_value_type: str | None = setting(
        "-ctvd --cache-type-v-draft --spec-draft-type-v",
        "TYPE",
        kv_type,
        "the draft model's V cache type; by default as -ctv",
    )
    draft_gpu_layers: int | None = setting(
        "-ngld --n-gpu-layers-draft --gpu-layers-draft --spec-draft-ngl",
        "N",
        layers,
        "the draft model's layers on the GPU, or all; auto is all or none, as they fit",
        default="auto",
    )
    draft_devices: tuple[str, ...] | None = setting(
        "-devd --device-draft --spec-draft-device",
        "A,B",
        values.devices,
        "the draft model's GPUs, or none; by default one of -dev, or with -ts all of them",
    )
    draft_threads: int | None = setting(
        "-td --threads-draft --spec-draft-threads",
        "N",
        thread_count,
        "the draft model's CPU threads; by default as -t",
    )
    draft_batch_threads: int | None = setting(
        "-tbd --threads-batch-draft --spec-draft-threads-batch",
        "N",
        thread_count,
        "-tb for the draft model; by default as -td, or else as -tb",
    )
    draft_micro_batch_size: int = setting(
        "--spec-draft-n-ubatch", "N", count, "-ub for the draft model; 0 for as -ub", default="0"
    )
    draft_cpu_moe: bool = switch(
        "-cmoed --cpu-moe-draft --spec-draft-cpu-moe", "-cmoe for the draft model"
    )
    draft_cpu_moe_layers: int = setting(
        "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe",
        "N",
        number(int, 0, 1000),
        "-ncmoe for the draft model",
        default="0",
    )
    draft_overrides: tuple[tuple[str, str], ...] | None = setting(
        "-otd --override-tensor-draft --spec-draft-override-tensor",
        "PATTERN=DEVICE",
        values.overrides,
        "-ot for the draft model",
        is_repeatable=True,
    )
    lease: float = setting(
        "--lease",
        "SECONDS",
        number(float, 0.2, 60),
        "a worker that Redis has not heard from for this long loses its requests",
        default=str(WORKER_LEASE_SECONDS),
    )
    stall_timeout: float = setting(
        "--stall-timeout",
        "SECONDS",
        number(float, 0.1),
        "a worker exits if a step takes this long, and also 10 times its longest step so far",
        default=str(STALL_SECONDS),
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
        "KV cells that all its requests share; 0 for the model's trained length",
        default="8192",
    )
    slots: int = setting(
        "-np --parallel",
        "N",
        number(int, 1, 128),
        "requests that it drafts for at once",
        default="8",
    )


@dataclass(frozen=True)
class UpSettings:
    """`up`."""

    workers: int = setting("--workers", "N", number(int, 1, 256), "workers to start", default="1")
    share_redis: tuple[str | None, int] | None = setting(
        "--share-redis",
        "HOST:PORT",
        values.shared_address,
        "let other machines join, under a generated password; with no value, at this machine's "
        "address on the local network and port 6379",
        bare="auto",
    )
