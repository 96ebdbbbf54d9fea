"""BERT's tokenizer, built from a GGUF's vocabulary with the library that its models were trained
with. llama.cpp's own drops most of each Korean syllable and the vowel signs of Indic scripts."""

from gguf import TokenType
from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from common.model_file.gguf_header import GgufHeader

_WORD_START = "\u2581"  # llama.cpp marks the start of a word, where BERT marks the rest with ##
_DEFAULT_UNKNOWN = 100


class WordPieceTokenizer:
    def __init__(self, header: GgufHeader) -> None:
        texts, kinds = (header.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
        pieces = {
            text[1:] if text.startswith(_WORD_START) else f"##{text}": token
            for token, text in enumerate(texts)
            if not kinds or kinds[token] != TokenType.CONTROL
        }
        pieces["[UNK]"] = header.get("tokenizer.ggml.unknown_token_id", _DEFAULT_UNKNOWN)
        self._tokenizer = Tokenizer(WordPiece(pieces, unk_token="[UNK]"))
        self._tokenizer.normalizer = BertNormalizer(
            lowercase=header.get("tokenizer.ggml.normalizer.lowercase", True),
            strip_accents=header.get("tokenizer.ggml.normalizer.strip_accents"),
        )
        self._tokenizer.pre_tokenizer = BertPreTokenizer()

    def tokenize(self, text: str) -> list[int]:
        """Adds no special tokens, and finds none in the text."""
        tokens: list[int] = self._tokenizer.encode(text).ids
        return tokens
