"""A release's folder of fixtures, and the comparison that lets today's code add to them."""

import json
from pathlib import Path
from typing import NamedTuple

RELEASES = Path(__file__).with_name("releases")
MODEL_NAME = "tiny"
NAMED_KEY, UNNAMED_KEY = "chat-secret", "unnamed-secret"  # from keys.toml and settings.toml


class Release(NamedTuple):
    folder: Path

    def read(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def write(self, name, value):
        """Writes a line for each entry, which keeps the file short and easy to search."""
        lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in value.items())
        (self.folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def without_additions(today, released):
    """Returns `today` less the fields, at any depth, that `released` does not have."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {k: without_additions(v, released[k]) for k, v in today.items() if k in released}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(without_additions, today, released))
    return today
