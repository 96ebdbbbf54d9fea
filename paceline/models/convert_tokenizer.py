"""Describes a checkpoint's tokenizer in GGUF terms: byte-level BPE, or SentencePiece BPE.

llama.cpp has its own code for each pre-tokenizer, chosen by name. So a tokenizer is
converted only when its rules are exactly those behind one of the names.
"""

import json
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from common.errors import SetupError
from common.model_file.gguf_header import PREPEND_SCHEME_KEY

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_SPLIT = "|".join([_CONTRACTIONS, _WORDS, r"\p{N}{1,3}", _REST])

# (splitting rules, whether a word in the vocabulary skips the merges) -> llama.cpp's name
_PRE_TOKENIZERS = {
    (("bytes, split",), False): "gpt-2",
    (("each digit", "bytes, split"), False): "smollm",
    ((_LLAMA3_SPLIT, "bytes"), True): "llama-bpe",
}


class NotConvertibleError(Exception):
    """A checkpoint is beyond Paceline's own converter. The message says why."""


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path} is not a JSON object: {error}") from None


class Tokenizer:
    def __init__(self, folder: Path, config: dict[str, Any], generation: dict[str, Any]) -> None:
        self._folder = folder
        self._config = config
        self._generation = generation
        self._options = read_json(folder / "tokenizer_config.json")
        self._definition = read_json(folder / "tokenizer.json")
        # A model's embedding may have more rows than its tokenizer has tokens.
        size = config["vocab_size"]
        self._texts = [f"[PAD{token}]" for token in range(size)]
        self._types = [TokenType.UNUSED] * size
        self._scores = [0.0] * size
        self._pre_tokenizer: str | None = None  # None for SentencePiece
        is_byte_level = any(step.get("type") == "ByteLevel" for step in self._splitters())
        if (folder / "tokenizer.model").exists() and not is_byte_level:
            self._read_sentencepiece()
        else:
            self._read_byte_level()
        listed = self._options.get("added_tokens_decoder", {})
        added = {int(token): entry for token, entry in listed.items()}
        added |= {entry["id"]: entry for entry in self._definition.get("added_tokens", [])}
        for token, entry in added.items():
            if token >= size or self._types[token] != TokenType.UNKNOWN:
                kind = TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED
                self._define(token, entry["content"], kind)

    def _define(self, token: int, text: str, kind: TokenType) -> None:
        if token >= len(self._texts):
            raise NotConvertibleError(f"its tokenizer has token {token}, and its model does not")
        self._texts[token], self._types[token] = text, kind

    def _splitters(self) -> list[dict[str, Any]]:
        splitter = self._definition.get("pre_tokenizer") or {}
        return list(splitter.get("pretokenizers", [splitter]))

    def _read_byte_level(self) -> None:
        model = self._definition.get("model", {})
        rules = tuple(map(_splitting_rule, self._splitters()))
        self._pre_tokenizer = _PRE_TOKENIZERS.get((rules, bool(model.get("ignore_merges"))))
        if (
            self._pre_tokenizer is None
            or model.get("type") != "BPE"
            or self._definition.get("normalizer")
        ):
            raise NotConvertibleError(
                "its tokenizer is none of SentencePiece BPE, GPT-2, SmolLM and Llama 3"
            )
        for text, token in model["vocab"].items():
            self._define(token, text, TokenType.NORMAL)

    def _read_sentencepiece(self) -> None:
        model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        try:
            model.ParseFromString((self._folder / "tokenizer.model").read_bytes())
        except DecodeError:
            raise NotConvertibleError("its tokenizer.model is not SentencePiece") from None
        training, normalizer = model.trainer_spec, model.normalizer_spec
        if training.model_type != training.BPE or not training.byte_fallback:
            raise NotConvertibleError("its SentencePiece tokenizer is not BPE with byte fallback")
        if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
            raise NotConvertibleError("its SentencePiece tokenizer normalizes text")
        for token, piece in enumerate(model.pieces):
            self._define(token, piece.piece, TokenType(piece.type))  # GGUF uses the same numbers
            self._scores[token] = piece.score
        self._adds_space: bool = normalizer.add_dummy_prefix

    def describe(self, writer: gguf.GGUFWriter) -> None:
        if self._pre_tokenizer is None:
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(self._scores)
            scheme = self._prepend_scheme()
            writer.add_add_space_prefix(scheme != "never")
            writer.add_string(PREPEND_SCHEME_KEY, scheme)
        else:
            merges = self._definition["model"]["merges"]
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre_tokenizer)
            writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
        writer.add_token_list(self._texts)
        writer.add_token_types(self._types)
        self._describe_special_tokens(writer)
        template_file = self._folder / "chat_template.jinja"
        if template_file.exists():
            writer.add_chat_template(template_file.read_text(encoding="utf-8"))
        elif self._options.get("chat_template"):
            writer.add_chat_template(self._options["chat_template"])

    def _prepend_scheme(self) -> str:
        """Where SentencePiece's leading space goes: "always" means after special tokens too."""
        for step in self._splitters():
            if step.get("type") == "Metaspace" and "prepend_scheme" in step:
                return str(step["prepend_scheme"])
        if not self._adds_space or self._options.get("add_prefix_space") is False:
            return "never"
        # An older tokenizer.json adds the space in its normalizer, whatever `legacy` says.
        return (
            "first" if self._options.get("legacy") is False and not self._definition else "always"
        )

    def _describe_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        for token in self._special("bos")[:1]:
            writer.add_bos_token_id(token)
        for token in self._special("unk")[:1]:
            writer.add_unk_token_id(token)
        # GGUF has room for three tokens that end a reply.
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(adders, self._special("eos"), strict=False):
            add(token)
        adds_bos = self._options.get("add_bos_token")
        if adds_bos is None:
            adds_bos = self._pre_tokenizer is None or self._post_processor_adds_bos()
        writer.add_add_bos_token(adds_bos)

    def _special(self, role: str) -> list[int]:
        """The ids for a role such as "eos", with the one from tokenizer_config.json first."""
        named = self._options.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        tokens: list[Any] = [self._texts.index(text)] if text in self._texts else []
        for source in (self._config, self._generation):
            listed = source.get(f"{role}_token_id")
            tokens += listed if isinstance(listed, list) else [listed]
        return [token for token in dict.fromkeys(tokens) if token in range(len(self._texts))]

    def _post_processor_adds_bos(self) -> bool:
        processor = self._definition.get("post_processor") or {}
        return any(
            "SpecialToken" in step["single"][0]
            for step in processor.get("processors", [processor])
            if step.get("type") == "TemplateProcessing"
        )


def _splitting_rule(step: dict[str, Any]) -> str:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return "each digit"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes, split" if step.get("use_regex", True) else "bytes"
        case {"type": "Split", "behavior": "Isolated", "invert": False}:
            return str(step["pattern"].get("Regex"))
    return "unknown"
