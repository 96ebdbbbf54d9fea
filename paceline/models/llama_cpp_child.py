"""Runs llama.cpp's `convert_hf_to_gguf.py` so that it cannot run a checkpoint's code.

That converter passes `trust_remote_code=True` to transformers for a dozen model families, loads
pickles with `torch.load`, and fetches other repositories. The caller gives it a folder of data
files alone. Here the flag is turned off, and an audit hook refuses the acts themselves, whichever
library attempts them.

Usage: python -P llama_cpp_child.py CONVERTER ARGUMENT..., in a scratch folder. On failure the last
line of standard output is the reason. The process ends when its standard input closes. This file
is run by its path, and imports nothing of Paceline's, since the converter has its own `gguf`.
"""

import importlib
import json
import logging
import os
import runpy
import sys
import threading
import traceback
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

REFUSED_STATUS = 3  # the model cannot be converted, whatever its weights are

_NEEDS_CODE = "it needs code from its repository, which is never run"
_REFUSED_EVENTS = {
    "pickle.find_class": "it needs a pickle, which is never loaded",
    "socket.connect": "it needs files from another repository",
    "socket.getaddrinfo": "it needs files from another repository",
}


class RefusedError(Exception):
    pass


def _refuse_unsafe_acts(scratch: Path) -> None:
    """`scratch` holds the checkpoint, and the folder to which transformers copies remote code."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _REFUSED_EVENTS:
            raise RefusedError(_REFUSED_EVENTS[event])
        if event == "exec":  # imports too
            file = Path(getattr(arguments[0], "co_filename", ""))
            if file.is_relative_to(scratch):
                raise RefusedError(_NEEDS_CODE)

    sys.addaudithook(audit)


def _distrust_remote_code() -> None:
    """Makes transformers use its own tokenizer classes, which serve most models that bring one."""
    import torch
    from transformers import AutoTokenizer

    load_tokenizer = AutoTokenizer.from_pretrained

    def from_pretrained(*arguments: Any, **options: Any) -> Any:
        try:
            return load_tokenizer(*arguments, **options | {"trust_remote_code": False})
        except ValueError as error:
            if "trust_remote_code" in str(error):
                raise RefusedError(_NEEDS_CODE) from None
            raise

    def load_pickle(*arguments: Any, **options: Any) -> Any:
        raise RefusedError(_REFUSED_EVENTS["pickle.find_class"])

    AutoTokenizer.from_pretrained = from_pretrained
    torch.load = load_pickle  # its own unpickler raises no audit event


def _keep_pooler(checkpoint: Path) -> None:
    """Keeps the dense layer that a BERT cross-encoder has before its classifier. The converter
    drops it, though llama.cpp runs RoBERTa's, which differs only in name."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    if config.get("architectures") != ["BertForSequenceClassification"]:
        return
    model = importlib.import_module("conversion.bert").BertModel
    keep = model.filter_tensors.__func__

    def filter_tensors(cls: type, item: tuple[str, Any]) -> Any:
        return keep(cls, (item[0].replace("bert.pooler.dense.", "classifier.dense."), item[1]))

    model.filter_tensors = classmethod(filter_tensors)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> int:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    errors = BufferingHandler(capacity=1000)
    logging.basicConfig(level=logging.ERROR, handlers=[errors])
    converter = Path(sys.argv.pop(1))
    sys.path.insert(0, str(converter.parent))
    try:
        _distrust_remote_code()
        _refuse_unsafe_acts(Path.cwd())
        _keep_pooler(Path(sys.argv[1]))
        runpy.run_path(str(converter), run_name="__main__")
    except SystemExit:  # it logs an error and exits, as for an unknown architecture
        print(errors.buffer[-1].getMessage() if errors.buffer else "it gave no reason")
        return REFUSED_STATUS
    except (RefusedError, NotImplementedError) as error:
        print(*str(error).split())
        return REFUSED_STATUS
    except Exception as error:
        traceback.print_exc(file=sys.stdout)
        print(f"{type(error).__name__}:", *str(error).split())
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
