"""Damages GGUF files, as a failing disk or a careless copy would."""

from common.model_file.gguf_header import GgufHeader


def spoil(path, tensor_name, size=64 * 1024):
    """Writes 0xFF over the middle of a tensor, in place."""
    (tensor,) = [each for each in GgufHeader.read(path).tensors if each.name == tensor_name]
    size = min(size, tensor.size)
    with path.open("r+b") as file:
        file.seek(tensor.start + (tensor.size - size) // 2)
        file.write(b"\xff" * size)
    return path
