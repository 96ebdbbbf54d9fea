"""`--chat-template`, as a name or as Jinja text."""

import ctypes
from pathlib import Path

import llama_cpp
import pytest

from common.errors import SetupError
from gateway.output.syntax import Syntax
from gateway.prompt.chat import Chat, ChatRenderer, Tokens
from gateway.prompt.named_templates import NAMES
from paceline.settings.chat_template import chosen_template
from tests.support.settings import settings

TURNS = [("system", "Be brief"), ("user", 'Say "é" {}'), ("assistant", "No"), ("user", "Why?")]


def rendered_by_llama_cpp(name, turns):
    messages = (llama_cpp.llama_chat_message * len(turns))(
        *((role.encode(), text.encode()) for role, text in turns)
    )
    buffer = ctypes.create_string_buffer(1000)
    llama_cpp.llama_chat_apply_template(name.encode(), messages, len(turns), True, buffer, 1000)
    return buffer.value.decode()


@pytest.mark.parametrize("name", NAMES)
def test_a_named_template_gives_llama_cpps_prompt(name):
    renderer = ChatRenderer(chosen_template(name, None), Tokens("<s>", "</s>", ends=["</s>"]))
    for turns in (TURNS, TURNS[1:]):
        chat = Chat([{"role": role, "content": text} for role, text in turns], [], {})
        assert renderer.render(chat, None) == (rendered_by_llama_cpp(name, turns), Syntax())


def test_jinja_text_is_taken_as_it_is():
    given = settings("--chat-template {{messages[0].content}}").chat_template
    assert chosen_template(given, None) == "{{messages[0].content}}"


@pytest.mark.parametrize(
    ("given", "path", "problem"),
    [
        ("gpt-oss", None, "one of chatml, .* not 'gpt-oss'. Leave it out"),
        ("./my.jinja", None, "name a file with --chat-template-file"),
        ("{% if %}", None, "cannot use --chat-template: .* not valid"),
        ("chatml", Path("my.jinja"), "cannot be used together"),
    ],
)
def test_any_other_value_is_refused_with_what_to_do(given, path, problem):
    with pytest.raises(SetupError, match=problem):
        chosen_template(given, path)
