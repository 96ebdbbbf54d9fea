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


def spoil_embedding(path, token):
    """Writes 0xFF over one token's embedding, all but its first four bytes."""
    (table,) = [each for each in GgufHeader.read(path).tensors if each.name == "token_embd.weight"]
    size = table.size // table.shape[-1]
    with path.open("r+b") as file:
        file.seek(table.start + token * size + 4)
        file.write(b"\xff" * (size - 4))
    return path
