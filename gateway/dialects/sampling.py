"""The sampling options that every dialect takes, with OpenAI's and llama-server's names."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from common.protocol.defaults import MAX_DRY_BREAKERS
from common.protocol.messages import SamplerName
from common.protocol.samplers import sampler_named, split_samplers
from gateway.dialects.fields import invalid
from gateway.request import TextBias

_ID = re.compile(r"-?[0-9]+(\.0*)?")
_MAX_SAMPLERS = 16
_MAX_BIASED_CHARACTERS = 2**16

Count = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 stands for "no limit"
_Size = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Factor = Annotated[float, Meta(ge=0, le=100)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)]
_Names = Annotated[list[str], Meta(max_length=64)]
_Biases = dict[str, Any] | list[tuple[Any, Any]]


class _AsInJobs(msgspec.Struct, kw_only=True):
    """The options that go into a job's `Sampling` as they are."""

    temperature: _Factor | None = None
    top_k: Count | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repeat_penalty: _RepeatPenalty | None = None
    repeat_last_n: Count | None = None
    top_n_sigma: Annotated[float, Meta(ge=-100, le=100)] | None = None
    typical_p: _Fraction | None = None
    xtc_probability: _Fraction | None = None
    xtc_threshold: _Fraction | None = None
    dry_multiplier: _Factor | None = None
    dry_base: _Factor | None = None
    dry_allowed_length: _Size | None = None
    dry_penalty_last_n: Count | None = None
    min_keep: _Size | None = None


class SamplingOptions(_AsInJobs, kw_only=True):
    seed: int | None = None
    repetition_penalty: _RepeatPenalty | None = None
    logit_bias: _Biases = {}
    dry_sequence_breakers: list[str] | str | None = None
    samplers: _Names | Annotated[str, Meta(max_length=256)] = []
    adaptive_target: float = -1


def sampling_of(options: SamplingOptions) -> dict[str, Any]:
    """Returns the fields of `Sampling` that a request gives."""
    given = {name: getattr(options, name) for name in _AsInJobs.__struct_fields__}
    given["samplers"] = _samplers(options)
    sampling = {name: value for name, value in given.items() if value is not None}
    if options.repetition_penalty is not None:
        sampling.setdefault("repeat_penalty", options.repetition_penalty)
    if sampling.get("dry_base", 1) < 1:  # llama-server then uses its default
        del sampling["dry_base"]
    if options.seed not in (None, -1):  # -1 is llama-server's "pick one"
        sampling["seed"] = options.seed % 2**63
    by_id = [(key, bias) for key, bias in _biases(options.logit_bias) if isinstance(key, int)]
    sampling["logit_bias"] = {token: bias for token, bias in by_id if bias is not None}
    sampling["banned"] = [token for token, bias in by_id if bias is None]
    return sampling


def text_biases_of(options: SamplingOptions) -> list[TextBias]:
    pairs = _biases(options.logit_bias)
    biases = [TextBias(key, bias) for key, bias in pairs if isinstance(key, str)]
    if sum(len(each.text) for each in biases) > _MAX_BIASED_CHARACTERS:
        raise invalid("logit_bias", f"takes up to {_MAX_BIASED_CHARACTERS} characters of text")
    return biases


def breakers_of(options: SamplingOptions) -> list[str] | None:
    """Reads `dry_sequence_breakers`. Some web chats send the list as a string of JSON."""
    breakers = options.dry_sequence_breakers
    if isinstance(breakers, str):
        try:
            breakers = msgspec.json.decode(breakers or "null", type=list[str] | None)
        except (msgspec.DecodeError, UnicodeError):
            raise invalid("dry_sequence_breakers", "must be a list of strings") from None
    if breakers is None:
        return None
    if len(distinct := list(dict.fromkeys(breakers))) > MAX_DRY_BREAKERS:
        raise invalid("dry_sequence_breakers", f"takes up to {MAX_DRY_BREAKERS} strings")
    return distinct


def _samplers(options: SamplingOptions) -> list[SamplerName] | None:
    """Reads the order, as names or as a string of letters. Unknown names are skipped, as in
    llama-server, since web chats still list samplers that it has dropped."""
    order = options.samplers
    spellings = split_samplers(order) if isinstance(order, str) else order
    given = {name.lower().replace("-", "").replace("_", "") for name in spellings}
    if options.adaptive_target >= 0 and given & {"adaptivep", "a"}:
        raise invalid("adaptive_target", "is not supported", "unsupported")
    # Editors list `infill` in place of min-p and temperature, which then stand in for it.
    if not given or given & {"infill", "i"}:
        return None
    names = [name for name in map(sampler_named, spellings) if name]
    if not 0 < len(names) <= _MAX_SAMPLERS:
        raise invalid("samplers", f"must name 1 to {_MAX_SAMPLERS} known samplers")
    return names


def _biases(entries: _Biases) -> Iterator[tuple[int | str, float | None]]:
    """Reads `logit_bias` as OpenAI's object or llama-server's pairs. A key is a token id or a
    text. `false` bans its tokens, and gives a bias of None."""
    for key, value in entries.items() if isinstance(entries, dict) else entries:
        is_text = isinstance(key, str) and not _ID.fullmatch(key)
        try:
            target = key if is_text else msgspec.convert(key, Count, strict=False)
            if value is not None:
                yield (
                    target,
                    None if value is False else msgspec.convert(value, _Bias, strict=False),
                )
        except msgspec.ValidationError:
            problem = "must map token ids or texts to numbers from -100 to 100"
            raise invalid("logit_bias", problem) from None
