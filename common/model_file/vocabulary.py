"""A model's vocabulary and tokenizer, loaded by llama.cpp from a tensor-free GGUF header.

Every process that uses llama.cpp imports this module first, so it also captures llama.cpp's log.
"""

import ctypes
import functools
import logging
import os
import re
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import llama_cpp

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader

_GGML_LOG_WARNING, _GGML_LOG_ERROR = 3, 4  # of ggml.h
# llama.cpp warns of these, but they are what Paceline intends, or need nothing of the user.
_EXPECTED = re.compile(
    "peer closed|possible training context overflow|full-size SWA cache|sharing with layer"
    "|overrides to CPU are used with mmap|setting new yarn_attn_factor|for Gemma4"
    "|attribute to USER_DEFINED|from EOG list|control-looking token|dummy tokens"
    "|non-consecutive token position|audio input is in experimental|default pooling_type"
    "|special_eos_id is not in special_eog_ids|model has unused tensor|shared source cache"
)
_FIM = ("pre", "suf", "mid", "rep", "sep")

_log = logging.getLogger("llama.cpp")
_log.addHandler(logging.NullHandler())  # or a gateway's children would repeat a worker's warnings
_errors: deque[str] = deque(maxlen=8)
_warned: set[str] = set()
_recordings: list[list[str]] = []


def _record(level: int, text: bytes, _user_data: ctypes.c_void_p) -> None:
    """Keeps errors for `take_llama_error`, and logs each kind of warning once. Many come for each
    layer or token, and all come again with each dry run."""
    line = text.decode(errors="replace").strip()
    for lines in _recordings:
        lines.append(line)
    if level == _GGML_LOG_ERROR:
        _errors.append(line)
    if level == _GGML_LOG_WARNING and not _EXPECTED.search(line):
        kind = re.sub(r"'.*'|\S*\d\S*|[\s*]", "", line)
        if kind not in _warned and not kind.endswith(":"):
            _warned.add(kind)
            return _log.warning("llama.cpp: %s", " ".join(line.split()))
    if line.strip("."):
        _log.debug("%s", line)
    return None


log_callback = llama_cpp.llama_log_callback(_record)
llama_cpp.llama_log_set(log_callback, ctypes.c_void_p(0))


@functools.cache
def start_backends() -> None:
    """Starts llama.cpp's backends. One that fails, as CUDA does under a driver that is too old,
    only leaves its GPUs out, so its error is logged here."""
    llama_cpp.llama_backend_init()
    log_llama_errors()


def log_llama_errors() -> None:
    """Logs the errors that made no call fail, and so are nobody's to take."""
    while _errors:
        _log.warning("llama.cpp: %s", _errors.popleft())


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """Collects the lines that llama.cpp logs meanwhile, for facts that it reports nowhere else."""
    lines: list[str] = []
    _recordings.append(lines)
    try:
        yield lines
    finally:
        _recordings.pop()


def take_llama_error() -> str:
    """Why llama.cpp's last call failed. Its first error line is the cause; the rest follow it."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return " ".join(cause.split(": ", 1)[-1].split())


class FimTokens(NamedTuple):
    """The fill-in-the-middle tokens. Each is None if the model lacks it."""

    prefix: int | None
    suffix: int | None
    middle: int | None
    repository: int | None
    file: int | None


class Vocabulary:
    """llama.cpp's tokenizer for one model. Its native memory is never freed."""

    def __init__(self, header: GgufHeader) -> None:
        _errors.clear()  # one that an earlier call left would pass for the cause of a failure
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        # Given no list, llama.cpp would start every backend to look for devices.
        no_devices = (ctypes.c_void_p * 1)()
        params.devices = ctypes.cast(no_devices, ctypes.c_void_p)
        with tempfile.NamedTemporaryFile(prefix="paceline-", suffix=".gguf") as file:
            file.write(header.to_bytes())
            file.flush()
            model = llama_cpp.llama_model_load_from_file(os.fsencode(file.name), params)
        vocab = model and llama_cpp.llama_model_get_vocab(model)
        if not vocab:
            raise SetupError(f"cannot load the model's vocabulary: {take_llama_error()}")
        self._vocab = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos = self._existing(llama_cpp.llama_vocab_bos(vocab))
        self.eos = self._existing(llama_cpp.llama_vocab_eos(vocab))
        self.sep = self._existing(llama_cpp.llama_vocab_sep(vocab))
        self.fim = FimTokens(
            *(self._existing(getattr(llama_cpp, f"llama_vocab_fim_{name}")(vocab)) for name in _FIM)
        )
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(vocab)
        self.adds_eos: bool = llama_cpp.llama_vocab_get_add_eos(vocab)
        self.adds_sep: bool = llama_cpp.llama_vocab_get_add_sep(vocab)
        self.end_tokens = frozenset(
            token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(vocab, token)
        )
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(count))
        self.suppressed_tokens = frozenset(suppressed[i] for i in range(count.value) if suppressed)

    def _existing(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None

    def text(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        spelling: bytes = llama_cpp.llama_vocab_get_text(self._vocab, token)
        return spelling.decode(errors="replace")

    def piece(self, token: int, *, shows_control: bool = False) -> bytes:
        """The bytes that the token adds to a reply, which may be part of a character. A control
        token adds none, unless `shows_control`."""
        size = 64
        while True:
            buffer = ctypes.create_string_buffer(size)
            written = llama_cpp.llama_token_to_piece(
                self._vocab, token, buffer, size, 0, shows_control
            )
            if written >= 0:
                return buffer.raw[:written]
            size = -written

    def is_control(self, token: int) -> bool:
        """Whether `tokenize` matches the token only with `parse_control`."""
        control = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        return self._has(token, control)

    def swallows_space_before(self, token: int) -> bool:
        return self._has(token, llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP)

    def swallows_space_after(self, token: int) -> bool:
        return self._has(token, llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)

    def _has(self, token: int, attributes: int) -> bool:
        return bool(llama_cpp.llama_vocab_get_attr(self._vocab, token) & attributes)

    def tokenize(self, text: str, *, parse_control: bool) -> list[int]:
        """Tokenizes without adding BOS. Some tokenizers crash on a very long word, so call this on
        a user's text only in a child process."""
        data = text.encode()
        size = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * size)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), tokens, size, False, parse_control
            )
            if count >= 0:
                return list(tokens[:count])
            size = -count
