"""Sets up logging, as text or as one JSON object a line."""

import json
import logging
import re
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from typing import Any

from common.errors import SetupError
from paceline.settings.shared import LogSettings


def set_up_logging(command: str, settings: LogSettings) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if settings.log_file:
        try:  # this handler opens the file again after logrotate has moved it
            handlers.append(WatchedFileHandler(settings.log_file, "a", "utf-8", errors="replace"))
        except OSError as error:
            raise SetupError(f"cannot log to {settings.log_file}: {error.strerror}") from None
    text = _Text(f"%(asctime)s {command}: %(message)s", "%H:%M:%S")
    for handler in handlers:
        handler.setFormatter(_Json(command) if settings.log_format == "json" else text)
    logging.basicConfig(handlers=handlers)
    logging.captureWarnings(True)
    for package in ("common", "gateway", "paceline", "worker"):
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger("gguf").setLevel(logging.ERROR)
    if settings.verbose:
        logging.getLogger("llama.cpp").setLevel(logging.DEBUG)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={_quoted(value)}" for name, value in _fields(record).items())
        return " ".join([super().formatMessage(record), *pairs])


class _Json(logging.Formatter):
    def __init__(self, command: str) -> None:
        super().__init__()
        self._command = command

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "command": self._command,
            "message": record.getMessage(),
        } | _fields(record)
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


def _quoted(value: Any) -> str:
    """Quotes a value, so that a client's text cannot break the line or control a terminal."""
    if isinstance(value, str) and re.fullmatch(r"[\w./:-]+", value, re.ASCII):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
