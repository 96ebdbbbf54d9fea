"""Reads and checks the template that replaces a model's own: a name, Jinja text, or a file."""

from pathlib import Path

from common.errors import RequestError, SetupError
from gateway.prompt.named_templates import NAMES, named_template
from gateway.prompt.template import ChatTemplate


def chosen_template(given: str | None, path: Path | None) -> str | None:
    """Returns the template of --chat-template or --chat-template-file, if either is set."""
    if given and path:
        raise SetupError("--chat-template and --chat-template-file cannot be used together")
    if not given:
        return read_template(path)
    if given.strip().lower() in NAMES:
        return named_template(given.strip().lower())
    if "{{" not in given and "{%" not in given:
        raise SetupError(
            f"--chat-template must be Jinja text or one of {', '.join(NAMES)}, not {given!r}. "
            "Leave it out for the model's own template, or name a file with --chat-template-file"
        )
    return _checked(given, "--chat-template")


def read_template(path: Path | None) -> str | None:
    if path is None:
        return None
    try:
        source = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read the chat template {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"cannot use {path}: {error}") from None
    if not source.strip():
        raise SetupError(f"the chat template {path} is empty")
    return _checked(source, str(path))


def _checked(source: str, origin: str) -> str:
    try:
        source.encode()  # a command line may hold bytes that are no text
        ChatTemplate(source, "", "")
    except (UnicodeEncodeError, RequestError) as error:
        raise SetupError(f"cannot use {origin}: {error}") from None
    return source
