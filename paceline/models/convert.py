"""Writes a Llama-architecture safetensors checkpoint as a GGUF file, with no loss of precision."""

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray
from tqdm import tqdm

from common.errors import SetupError
from paceline.models.convert_tokenizer import NotConvertibleError, Tokenizer, read_json
from paceline.models.safetensors import Tensor, read_tensors

_REQUIRED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings", "rms_norm_eps"),
)
_LAYER = (
    *("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("ffn_norm", "ffn_gate", "ffn_up", "ffn_down"),
)


class Checkpoint:
    """A model's folder. Opening it reads no weights, and may raise `NotConvertibleError`."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self._folder = folder
        if not (folder / "config.json").exists():
            raise SetupError(f"{folder} has no config.json: give a GGUF file or a model's folder")
        self._config = config = read_json(folder / "config.json")
        self._generation = read_json(folder / "generation_config.json")
        # Newer checkpoints keep all of this under `rope_parameters`.
        self._rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
        self._rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        self._rope_type = self._rope.get("rope_type") or self._rope.get("type") or "default"
        self._check()
        self._tokenizer = Tokenizer(folder, config, self._generation)
        self._heads = config["num_attention_heads"]
        self._kv_heads = config.get("num_key_value_heads") or self._heads
        self._head_size = config.get("head_dim") or config["hidden_size"] // self._heads
        index = read_json(folder / "model.safetensors.index.json").get("weight_map", {})
        self.weight_files: list[str] = sorted(set(index.values())) or ["model.safetensors"]

    def _check(self) -> None:
        config = self._config
        architectures = config.get("architectures") or [config.get("model_type")]
        if architectures not in (["LlamaForCausalLM"], ["llama"]):
            raise NotConvertibleError(f"its architecture is {architectures[0]}, not Llama")
        if missing := [key for key in _REQUIRED if key not in config]:
            raise NotConvertibleError(f"its config.json lacks {missing[0]}")
        if config.get("quantization_config"):
            raise NotConvertibleError("its weights are already quantized")
        if config.get("hidden_act", "silu") != "silu":
            raise NotConvertibleError(f"its activation is {config['hidden_act']}")
        if self._rope_type not in ("default", "linear", "llama3"):
            raise NotConvertibleError(f"its RoPE scaling is {self._rope_type}")

    def write_gguf(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, "llama")
        try:
            self._describe(writer)
            self._tokenizer.describe(writer)
            tensors = self._tensors()
        except KeyError as key:
            raise SetupError(f"cannot convert {self.name}: its description lacks {key}") from None
        for name, tensor in tensors.items():
            stored = tensor.stored
            writer.add_tensor_info(name, stored.shape, stored.dtype, stored.nbytes, tensor.kind)
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in tqdm(tensors.items(), unit="tensor", leave=False, disable=None):
                writer.write_tensor_data(self._in_llama_cpp_order(name, tensor.stored))

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_name(self.name)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        if self._rope_type == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._rope["factor"])
        for key, add in (
            ("temperature", writer.add_sampling_temp),
            ("top_k", lambda count: writer.add_sampling_top_k(int(count))),
            ("top_p", writer.add_sampling_top_p),
            ("min_p", writer.add_sampling_min_p),
            ("repetition_penalty", writer.add_sampling_penalty_repeat),
        ):
            if self._generation.get(key) is not None:
                add(self._generation[key])

    def _tensors(self) -> dict[str, Tensor]:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        tensors = {}
        for file in self.weight_files:
            for original, tensor in read_tensors(self._folder / file).items():
                if original.endswith("rotary_emb.inv_freq"):
                    continue
                name = names.get_name(original, try_suffixes=(".weight", ".bias"))
                if name is None:
                    raise SetupError(
                        f"cannot convert {self.name}, so a GGUF is needed: "
                        f"Llama has no tensor {original}"
                    )
                # llama.cpp computes with vectors in float32 only.
                tensors[name] = _float32(tensor.as_float32()) if tensor.stored.ndim == 1 else tensor
        needed = ["token_embd", "output_norm"]
        needed += [
            f"blk.{n}.{part}" for n in range(self._config["num_hidden_layers"]) for part in _LAYER
        ]
        if self._config.get("tie_word_embeddings"):
            tensors.pop("output.weight", None)
        else:
            needed.append("output")
        if missing := [name for name in needed if f"{name}.weight" not in tensors]:
            raise SetupError(f"cannot convert {self.name}: its weights lack {missing[0]}")
        if self._rope_type == "llama3":
            tensors["rope_freqs.weight"] = _float32(self._llama3_frequency_divisors())
        return tensors

    def _in_llama_cpp_order(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Interleaves the rows of query and key weights. A checkpoint's RoPE rotates element i of
        a head with element i + half, where llama.cpp's rotates neighbours."""
        if ".attn_q." not in name and ".attn_k." not in name:
            return values
        halves = values.reshape(-1, 2, self._head_size // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)

    def _llama3_frequency_divisors(self) -> NDArray[Any]:
        """Llama 3's RoPE divides low frequencies by `factor`, keeps high ones and interpolates."""
        rope = self._rope
        exponents = np.arange(0, self._head_size, 2) / self._head_size
        wavelengths = 2 * math.pi * float(rope["rope_theta"]) ** exponents
        turns = rope["original_max_position_embeddings"] / wavelengths
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]))


def _float32(values: NDArray[Any]) -> Tensor:
    return Tensor(GGMLQuantizationType.F32, values.astype(np.float32))
