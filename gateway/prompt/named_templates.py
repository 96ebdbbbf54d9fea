"""Writes Jinja templates for the plain chat formats that `--chat-template` takes by name.

The names are llama.cpp's. Its other names are for models whose own templates also render tools or
reasoning, or that few still run.
"""

from typing import NamedTuple

from gateway.prompt.template import to_json


class _Turns(NamedTuple):
    """How each role's message is written, with `{}` for its text."""

    system: str | None  # None if there is no such role
    user: str
    assistant: str
    opening: str = ""  # of the reply
    start: str = ""  # of the prompt, after any BOS
    trims: bool = False  # the space around a message's text


def _by_role(turn: str, *, trims: bool = False) -> _Turns:
    """Returns a format whose turns differ only in the name that stands for `ROLE`."""
    system, user, assistant = (turn.replace("ROLE", role) for role in _ROLES)
    return _Turns(system, user, assistant, assistant.partition("{}")[0], trims=trims)


def _instructions(system: str, before: str, after: str, space: str = "") -> _Turns:
    """Returns a format with the system message inside the first of the user's turns."""
    return _Turns(system, "{}" + after, space + "{}</s>" + before, start=before)


def _mistral_v7(space: str) -> _Turns:
    system, user = (f"[{tag}]{space}{{}}[/{tag}]" for tag in ("SYSTEM_PROMPT", "INST"))
    return _Turns(system, user, space + "{}</s>")


_ROLES = ("system", "user", "assistant")
_NO_REPEATS = (
    "{% if not loop.first and loop.previtem.role == message.role %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
)
_DEEPSEEK_USER, _DEEPSEEK_REPLY, _DEEPSEEK_END = (
    f"<\uff5c{name}\uff5c>" for name in ("User", "Assistant", "end\u2581of\u2581sentence")
)
_COHERE_SYSTEM, _COHERE_USER, _COHERE_REPLY = (
    f"<|START_OF_TURN_TOKEN|><|{name}_TOKEN|>{{}}<|END_OF_TURN_TOKEN|>"
    for name in ("SYSTEM", "USER", "CHATBOT")
)
_GEMMA_USER, _GEMMA_REPLY = (f"<start_of_turn>{r}\n{{}}<end_of_turn>\n" for r in ("user", "model"))
_LLAMA_2_SYSTEM = "<<SYS>>\n{}\n<</SYS>>\n\n"
_LLAMA_2 = _instructions(_LLAMA_2_SYSTEM, "[INST] ", " [/INST]")
_VICUNA = _Turns("{}\n\n", "USER: {}\n", "ASSISTANT: {}</s>\n", "ASSISTANT:")

_FORMATS = {
    "chatml": _by_role("<|im_start|>ROLE\n{}<|im_end|>\n"),
    "command-r": _Turns(
        _COHERE_SYSTEM, _COHERE_USER, _COHERE_REPLY, _COHERE_REPLY.partition("{}")[0], trims=True
    ),
    "deepseek": _Turns(
        "{}", "### Instruction:\n{}\n", "### Response:\n{}\n<|EOT|>\n", "### Response:\n"
    ),
    "deepseek2": _Turns("{}\n\n", "User: {}\n\n", "Assistant: {}" + _DEEPSEEK_END, "Assistant:"),
    "deepseek3": _Turns(
        "{}\n\n", _DEEPSEEK_USER + "{}", _DEEPSEEK_REPLY + "{}" + _DEEPSEEK_END, _DEEPSEEK_REPLY
    ),
    "falcon3": _by_role("<|ROLE|>\n{}\n"),
    "gemma": _Turns(None, _GEMMA_USER, _GEMMA_REPLY, "<start_of_turn>model\n", trims=True),
    "granite": _by_role("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    "llama2": _LLAMA_2._replace(system="{}\n"),
    "llama2-sys": _LLAMA_2,
    "llama2-sys-bos": _LLAMA_2._replace(assistant="{}</s><s>[INST] "),
    "llama2-sys-strip": _LLAMA_2._replace(trims=True),
    "llama3": _by_role("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>", trims=True),
    "llama4": _by_role("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>", trims=True),
    "mistral-v1": _instructions("{}\n\n", " [INST] ", " [/INST]", " "),
    "mistral-v3": _instructions("{}\n\n", "[INST] ", "[/INST]", " "),
    "mistral-v3-tekken": _instructions("{}\n\n", "[INST]", "[/INST]"),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
    "openchat": _Turns(
        "{}<|end_of_turn|>",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
    ),
    "phi3": _by_role("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _by_role("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "vicuna": _VICUNA,
    "vicuna-orca": _VICUNA._replace(system="SYSTEM: {}\n"),
    "zephyr": _by_role("<|ROLE|>\n{}<|endoftext|>\n"),
}
NAMES = tuple(_FORMATS)


def named_template(name: str) -> str:
    turns = _FORMATS[name]
    text = "(message.content | trim)" if turns.trims else "message.content"
    branches = [
        f"message.role == '{role}' %}}{_output(turn, text)}"
        for role in _ROLES
        if (turn := getattr(turns, role)) is not None
    ]
    # Where a system message has no turn of its own, refusing repeats has neighbours merged.
    check = _NO_REPEATS if turns.start or turns.system is None else ""
    return (
        f"{_output(turns.start)}{{% for message in messages %}}{check}"
        f"{{% if {'{% elif '.join(branches)}"
        "{% else %}{{ raise_exception('It has no role ' ~ message.role) }}{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{_output(turns.opening)}{{% endif %}}"
    )


def _output(pattern: str, expression: str = "") -> str:
    """Returns the Jinja that writes a pattern, with an expression's value in place of `{}`."""
    return "{{ " + f" ~ {expression} ~ ".join(map(to_json, pattern.split("{}"))) + " }}"
