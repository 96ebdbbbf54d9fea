"""Splits a GGUF as llama.cpp's own tools do."""

import math

import gguf


def split_gguf(path, folder, count):
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(
        folder / "split.gguf",
        reader.fields["general.architecture"].contents(),
        split_max_tensors=math.ceil(len(reader.tensors) / count),
    )
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("split-*.gguf"))
