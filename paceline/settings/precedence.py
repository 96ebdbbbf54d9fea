"""Merges layers of settings, such as the file, the environment and the flags, as variables."""

from collections.abc import Mapping

# The variables that name one model, and those that only qualify the name. A layer that names the
# model replaces all of them, so that `-m` does not clash with an `hf-repo` in the file.
_MODELS = (
    ({"PACELINE_MODEL", "PACELINE_HF_REPO"}, {"PACELINE_HF_FILE"}),
    ({"PACELINE_MODEL_DRAFT", "PACELINE_HF_REPO_DRAFT"}, set[str]()),
)


def merged(*layers: Mapping[str, str]) -> dict[str, str]:
    """Each layer overrides those before it."""
    result: dict[str, str] = {}
    for layer in layers:
        for names, companions in _MODELS:
            if names & layer.keys():
                result = {n: text for n, text in result.items() if n not in names | companions}
        result |= layer
    return result
