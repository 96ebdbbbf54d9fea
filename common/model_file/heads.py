"""Tells from a GGUF's header whether it is a trained draft head, or a model that includes one."""

from typing import Literal

from common.model_file.gguf_header import GgufHeader

HeadKind = Literal["mtp", "gemma4", "eagle3", "dflash", "dspark", "dflash2", "lilicorr"]
BLOCK_KINDS: tuple[HeadKind, ...] = ("dflash", "dspark", "dflash2", "lilicorr")
TITLES: dict[HeadKind, str] = {
    "mtp": "MTP",
    "gemma4": "Gemma 4 MTP",
    "eagle3": "EAGLE-3",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "dflash2": "DFlash2",
    "lilicorr": "LiLiCorr",
}


def head_kind(header: GgufHeader) -> HeadKind | None:
    """Returns the kind of a file that is only a head, or None for a whole model. The header must
    list the tensors of all shards."""
    names = {tensor.name for tensor in header.tensors}
    match header.architecture:
        case "eagle3":
            return "eagle3"
        case "gemma4-assistant":
            return "gemma4"
        case "dflash" if "markov_w1.weight" in names:
            return "dspark"
        case "dflash" if "selector_hidden.weight" in names:
            return "dflash2"
        case "dflash":
            return "lilicorr" if "lilicorr.hidden_size" in header.entries else "dflash"
    has_trunk = layer_count(header) > 0 and any(name.startswith("blk.0.") for name in names)
    return "mtp" if mtp_layers(header) and names and not has_trunk else None


def mtp_layers(header: GgufHeader) -> range:
    """The blocks that the metadata sets aside for multi-token prediction. They come last."""
    return range(layer_count(header), _count(header, "block_count"))


def has_mtp_tensors(header: GgufHeader) -> bool:
    """Whether the file holds its MTP layers. Some are stripped of them, and still name them."""
    names, layers = {tensor.name for tensor in header.tensors}, mtp_layers(header)
    return bool(layers) and all(f"blk.{n}.nextn.eh_proj.weight" in names for n in layers)


def layer_count(header: GgufHeader) -> int:
    """The layers that a plain pass runs."""
    return _count(header, "block_count") - _count(header, "nextn_predict_layers")


def _count(header: GgufHeader, name: str) -> int:
    """A value of another type counts as 0. llama.cpp will name it when it loads the file."""
    value = header.parameter(name)
    return value if isinstance(value, int) else 0
