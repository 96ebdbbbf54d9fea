"""Which model a worker or drafter loads, and how it is run."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.errors import SetupError
from paceline.settings import values
from paceline.settings.flags import setting
from paceline.settings.values import choice, count, not_empty, number, size, switch, word_or
from worker.config import KV_TYPES, FlashAttention

if TYPE_CHECKING:
    from paceline.models.pull import Fetching

kv_type = choice(*KV_TYPES)
_positive = number(float, 1e-6)
layers = word_or({"all": -1, "auto": -1}, number(int, -1, 2**31 - 1))
thread_count = word_or({"-1": None}, number(int, 1, 512))


def _flash_attention(text: str) -> str:
    with suppress(ValueError):
        return "on" if switch(text) else "off"
    return choice("on", "off", "auto")("auto" if text == "-1" else text)


@dataclass(frozen=True)
class FetchSettings:
    """Fetching models."""

    hf_token: str | None = setting(
        "-hft --hf-token",
        "TOKEN",
        values.secret,
        None,
        "for gated repositories; else HF_TOKEN",
        is_secret=True,
    )
    model_tokens: dict[str, str] | None = setting(
        "--model-token",
        "HOST=TOKEN",
        values.host_secrets,
        None,
        "credentials for a download or registry, also as HOST=USER:PASSWORD",
        is_secret=True,
        is_repeatable=True,
    )
    offline: bool = setting("--offline", None, switch, "false", "use only local and cached models")

    @property
    def fetching(self) -> "Fetching":
        from paceline.models.pull import Fetching

        return Fetching(self.model_tokens or {}, self.hf_token, self.offline)


@dataclass(frozen=True)
class SourceSettings(FetchSettings):
    """Which model."""

    model: str | None = setting(
        "-m --model -mu --model-url",
        "REF",
        not_empty,
        None,
        "a GGUF file, a safetensors folder, OWNER/REPO[:QUANT] on Hugging Face, https://, "
        "ollama:// or oci://; else SmolLM2-1.7B-Instruct with the 135M as draft, or for a drafter "
        "the 135M",
    )
    repository: str | None = setting(
        "-hf -hfr --hf-repo",
        "OWNER/REPO[:QUANT]",
        not_empty,
        None,
        "a model on Hugging Face, in place of -m",
    )
    repository_file: str | None = setting(
        "-hff --hf-file", "FILE", not_empty, None, "its file, in place of a quant"
    )

    @property
    def reference(self) -> str | None:
        if self.repository and self.model:
            raise SetupError("-m and -hf both name a model: give one")
        if self.repository_file and not self.repository:
            raise SetupError("-hff needs -hf")
        if self.repository and self.repository_file:
            return f"hf://{self.repository.partition(':')[0]}/{self.repository_file}"
        return f"hf://{self.repository}" if self.repository else self.model


@dataclass(frozen=True)
class DeviceSettings(SourceSettings):
    """Running the model."""

    threads: int | None = setting(
        "-t --threads",
        "N",
        thread_count,
        None,
        "CPU threads; else the physical cores within its affinity and quota, which `up` divides "
        "among its workers",
    )
    batch_threads: int | None = setting(
        "-tb --threads-batch",
        "N",
        thread_count,
        None,
        "the same for passes of several rows; else as -t",
    )
    batch_size: int = setting("-b --batch-size", "N", size, "2048", "a cap on the rows of a pass")
    micro_batch_size: int = setting(
        "-ub --ubatch-size", "N", size, "512", "the same; the smaller of the two counts"
    )
    flash_attention: FlashAttention = setting(
        "-fa --flash-attn",
        "on|off|auto",
        _flash_attention,
        "auto",
        "auto uses it where the device supports it",
        bare="on",
    )
    key_type: str = setting(
        "-ctk --cache-type-k", "TYPE", kv_type, "f16", f"the K cache: {', '.join(KV_TYPES)}"
    )
    value_type: str = setting("-ctv --cache-type-v", "TYPE", kv_type, "f16", "the V cache")
    gpu_layers: int = setting(
        "-ngl --n-gpu-layers --gpu-layers", "N", layers, "all", "the model's layers on the GPU"
    )
    devices: tuple[str, ...] | None = setting(
        "-dev --device",
        "A,B",
        values.devices,
        None,
        "the model's GPUs, or none; else all. `up` divides them among its workers",
    )
    tensor_split: tuple[float, ...] | None = setting(
        "-ts --tensor-split", "3,1", values.proportions, None, "each GPU's share of the layers"
    )
    split_mode: str = setting(
        "-sm --split-mode",
        "none|layer|row",
        choice("none", "layer", "row"),
        "layer",
        "how GPUs share the model",
    )
    main_gpu: int = setting("-mg --main-gpu", "N", count, "0", "the GPU that -sm none takes")
    cpu_moe: bool = setting("-cmoe --cpu-moe", None, switch, "false", "keep all experts on the CPU")
    cpu_moe_layers: int = setting(
        "-ncmoe --n-cpu-moe",
        "N",
        number(int, 0, 1000),
        "0",
        "keep the experts of the first N layers there",
    )
    overrides: tuple[tuple[str, str], ...] | None = setting(
        "-ot --override-tensor",
        "PATTERN=DEVICE",
        values.overrides,
        None,
        "where the tensors with such names go",
        is_repeatable=True,
    )
    no_kv_offload: bool = setting(
        "-nkvo --no-kv-offload",
        None,
        switch,
        "false",
        "keep the KV cache on the CPU",
        negations="-kvo --kv-offload",
    )
    no_mmap: bool = setting(
        "--no-mmap",
        None,
        switch,
        "false",
        "read the weights, and do not map them",
        negations="--mmap",
    )
    mlock: bool = setting("--mlock", None, switch, "false", "keep them out of swap")
    no_repack: bool = setting(
        "-nr --no-repack",
        None,
        switch,
        "false",
        "use llama.cpp's plain CPU kernels: slower, but workers share the mapped weights",
        negations="--repack",
    )


@dataclass(frozen=True)
class TuningSettings(DeviceSettings):
    """The target's adapters and RoPE."""

    loras: tuple[Path, ...] | None = setting(
        "--lora", "FILE", values.paths, None, "a LoRA adapter", is_repeatable=True
    )
    scaled_loras: tuple[tuple[Path, float], ...] | None = setting(
        "--lora-scaled",
        "FILE:SCALE",
        values.scaled_paths,
        None,
        "the same, with its weight",
        is_repeatable=True,
    )
    rope_scaling: str | None = setting(
        "--rope-scaling",
        "none|linear|yarn",
        choice("none", "linear", "yarn"),
        None,
        "else the model's own, as for all below. Once RoPE is changed, a request may use all of -c",
    )
    rope_scale: float | None = setting(
        "--rope-scale", "X", _positive, None, "stretches the context by X"
    )
    rope_freq_scale: float | None = setting(
        "--rope-freq-scale", "X", _positive, None, "the same by 1/X"
    )
    rope_freq_base: float | None = setting(
        "--rope-freq-base", "X", number(float, 0), None, "the base frequency"
    )
    yarn_orig_ctx: int | None = setting(
        "--yarn-orig-ctx", "N", count, None, "YaRN's original context"
    )
    yarn_ext_factor: float | None = setting(
        "--yarn-ext-factor", "X", number(float, -1), None, "YaRN's share of extrapolation"
    )
    yarn_attn_factor: float | None = setting(
        "--yarn-attn-factor", "X", number(float, -1), None, "YaRN's scale of attention"
    )
    yarn_beta_slow: float | None = setting(
        "--yarn-beta-slow", "X", number(float, -1), None, "YaRN's alpha"
    )
    yarn_beta_fast: float | None = setting(
        "--yarn-beta-fast", "X", number(float, -1), None, "YaRN's beta"
    )
