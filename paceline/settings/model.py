"""Declares which model a worker or drafter loads and how it runs, with adapters and projector."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from common.errors import SetupError
from paceline.settings import values
from paceline.settings.flags import setting, switch
from paceline.settings.values import choice, count, not_empty, number, size, word_or
from worker.config import KV_TYPES, FlashAttention

kv_type = choice(*KV_TYPES)
_positive = number(float, 1e-6)
layers = word_or({"all": -1, "auto": None, "-1": None}, number(int, 0, 2**31 - 1))
_image_tokens = word_or({"-1": None, "0": None}, number(int, 1, 2**16))
thread_count = word_or({"-1": None}, number(int, 1, 512))


def _flash_attention(text: str) -> str:
    with suppress(ValueError):
        return "on" if values.boolean(text) else "off"
    return choice("on", "off", "auto")("auto" if text == "-1" else text)


@dataclass(frozen=True)
class FetchSettings:
    """Fetching models."""

    hf_token: str | None = setting(
        "-hft --hf-token",
        "TOKEN",
        values.secret,
        "a Hugging Face token, for gated repositories; by default HF_TOKEN",
        is_secret=True,
    )
    model_tokens: dict[str, str] | None = setting(
        "--model-token",
        "HOST=TOKEN",
        values.host_secrets,
        "credentials for a download or registry, also as HOST=USER:PASSWORD",
        is_secret=True,
        is_repeatable=True,
    )
    offline: bool = switch("--offline", "use only local and cached models")


@dataclass(frozen=True)
class SourceSettings(FetchSettings):
    """Choosing the model."""

    model: str | None = setting(
        "-m --model -mu --model-url",
        "REF",
        not_empty,
        "a GGUF file, a safetensors folder, OWNER/REPO[:QUANT] on Hugging Face, https://, "
        "ollama:// or oci://; by default SmolLM2-1.7B-Instruct with the 135M as draft, or for a "
        "drafter the 135M",
    )
    repository: str | None = setting(
        "-hf -hfr --hf-repo",
        "OWNER/REPO[:QUANT]",
        not_empty,
        "a model on Hugging Face, in place of -m",
    )
    repository_file: str | None = setting(
        "-hff --hf-file", "FILE", not_empty, "a file of that repository, in place of a quant"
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
        "CPU threads; by default the physical cores within the affinity and the container's quota, "
        "which `up` divides among its workers",
    )
    batch_threads: int | None = setting(
        "-tb --threads-batch",
        "N",
        thread_count,
        "CPU threads for batches of more than one token; by default as -t",
    )
    batch_size: int = setting(
        "-b --batch-size", "N", size, "the most tokens in a batch", default="2048"
    )
    micro_batch_size: int = setting(
        "-ub --ubatch-size",
        "N",
        size,
        "also limits a batch, unless micro-batches are pipelined across GPUs",
        default="512",
    )
    flash_attention: FlashAttention = setting(
        "-fa --flash-attn",
        "on|off|auto",
        _flash_attention,
        "flash attention; auto uses it where the device supports it",
        default="auto",
        bare="on",
    )
    key_type: str = setting(
        "-ctk --cache-type-k",
        "TYPE",
        kv_type,
        f"the K cache's type: {', '.join(KV_TYPES)}",
        default="f16",
    )
    value_type: str = setting(
        "-ctv --cache-type-v", "TYPE", kv_type, "the V cache's type", default="f16"
    )
    gpu_layers: int | None = setting(
        "-ngl --n-gpu-layers --gpu-layers",
        "N",
        layers,
        "the model's layers on the GPU, or all; auto is as many as fit, or for a drafter all",
        default="auto",
    )
    rpc_servers: tuple[str, ...] | None = setting(
        "--rpc",
        "HOST:PORT,...",
        values.endpoints,
        "machines that run `paceline rpc-server`; their devices count as GPUs, named RPC0, RPC1 "
        "and so on. `up` divides the servers among its workers",
        is_repeatable=True,
    )
    devices: tuple[str, ...] | None = setting(
        "-dev --device",
        "A,B",
        values.devices,
        "the model's GPUs, or none; by default all. `up` divides them among its workers",
    )
    tensor_split: tuple[float, ...] | None = setting(
        "-ts --tensor-split",
        "3,1",
        values.proportions,
        "each GPU's share of the layers; by default as they fit",
    )
    split_mode: str = setting(
        "-sm --split-mode",
        "none|layer|row|tensor",
        choice("none", "layer", "row", "tensor"),
        "how GPUs share the model",
        default="layer",
    )
    main_gpu: int = setting(
        "-mg --main-gpu", "N", count, "the GPU that -sm none takes", default="0"
    )
    cpu_moe: bool = switch("-cmoe --cpu-moe", "keep all experts on the CPU")
    cpu_moe_layers: int | None = setting(
        "-ncmoe --n-cpu-moe",
        "N",
        word_or({"auto": None}, number(int, 0, 1000)),
        "keep the experts of the first N layers on the CPU; auto is as few as must be",
        default="auto",
    )
    overrides: tuple[tuple[str, str], ...] | None = setting(
        "-ot --override-tensor",
        "PATTERN=DEVICE",
        values.overrides,
        "put the tensors whose names match on that device",
        is_repeatable=True,
    )
    no_kv_offload: bool = switch(
        "-nkvo --no-kv-offload", "keep the KV cache on the CPU", negations="-kvo --kv-offload"
    )
    swa_full: bool = switch(
        "--swa-full",
        "give sliding-window layers the whole KV pool, so that any cached prefix can be reused; "
        "--cache-reuse and a drafter always do",
    )
    no_mmap: bool = switch(
        "--no-mmap", "read the weights instead of mapping them", negations="--mmap"
    )
    mlock: bool = switch("--mlock", "keep the weights out of swap")
    no_repack: bool = switch(
        "-nr --no-repack",
        "use llama.cpp's plain CPU kernels: slower, but workers share the mapped weights",
        negations="--repack",
    )


@dataclass(frozen=True)
class TuningSettings(DeviceSettings):
    """The target's adapters and RoPE."""

    loras: tuple[Path, ...] | None = setting(
        "--lora", "FILE", values.paths, "a LoRA adapter", is_repeatable=True
    )
    scaled_loras: tuple[tuple[Path, float], ...] | None = setting(
        "--lora-scaled",
        "FILE:SCALE",
        values.scaled_paths,
        "a LoRA adapter and its scale",
        is_repeatable=True,
    )
    rope_scaling: str | None = setting(
        "--rope-scaling",
        "none|linear|yarn",
        choice("none", "linear", "yarn"),
        "the RoPE scaling method. All RoPE and YaRN settings default to the model's own. Once one "
        "is changed, a request may use all of -c",
    )
    rope_scale: float | None = setting("--rope-scale", "X", _positive, "stretches the context by X")
    rope_freq_scale: float | None = setting(
        "--rope-freq-scale", "X", _positive, "stretches the context by 1/X"
    )
    rope_freq_base: float | None = setting(
        "--rope-freq-base", "X", number(float, 0), "RoPE's base frequency"
    )
    yarn_orig_ctx: int | None = setting("--yarn-orig-ctx", "N", count, "YaRN's original context")
    yarn_ext_factor: float | None = setting(
        "--yarn-ext-factor", "X", number(float, -1), "YaRN's extrapolation factor"
    )
    yarn_attn_factor: float | None = setting(
        "--yarn-attn-factor", "X", number(float, -1), "YaRN's attention scale"
    )
    yarn_beta_slow: float | None = setting(
        "--yarn-beta-slow", "X", number(float, -1), "YaRN's alpha"
    )
    yarn_beta_fast: float | None = setting(
        "--yarn-beta-fast", "X", number(float, -1), "YaRN's beta"
    )


@dataclass(frozen=True)
class VisionSettings(TuningSettings):
    """The projector, with which the model sees images."""

    projector: str | None = setting(
        "-mm --mmproj -mmu --mmproj-url",
        "REF",
        not_empty,
        "the model's projector for images: a GGUF file, hf://OWNER/REPO/FILE or https://; by "
        "default the one that comes with the model",
    )
    no_projector: bool = switch(
        "--no-mmproj --no-mmproj-auto", "use no projector", negations="--mmproj-auto"
    )
    no_projector_offload: bool = switch(
        "--no-mmproj-offload", "keep the projector on the CPU", negations="--mmproj-offload"
    )
    image_min_tokens: int | None = setting(
        "--image-min-tokens",
        "N",
        _image_tokens,
        "the fewest tokens for an image, if the model's number varies; by default the model's own",
    )
    image_max_tokens: int | None = setting(
        "--image-max-tokens", "N", _image_tokens, "the most tokens for an image, likewise"
    )
    image_cache_mib: int = setting(
        "--image-cache-ram",
        "MIB",
        count,
        "RAM for encoded images, which spares encoding one again when its KV cells cannot be "
        "reused",
        default="256",
    )
