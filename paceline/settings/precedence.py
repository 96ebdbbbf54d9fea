"""Merges layers of settings, each of them in the form of variables."""

from collections.abc import Mapping

# Ways to name one model, and what goes with them. A layer that names it overrules them all.
_MODELS = (
    ({"PACELINE_MODEL", "PACELINE_HF_REPO"}, {"PACELINE_HF_FILE"}),
    ({"PACELINE_MODEL_DRAFT", "PACELINE_HF_REPO_DRAFT"}, set[str]()),
)


def merged(*layers: Mapping[str, str]) -> dict[str, str]:
    """Each beats those before it."""
    result: dict[str, str] = {}
    for layer in layers:
        for names, companions in _MODELS:
            if names & layer.keys():
                result = {n: text for n, text in result.items() if n not in names | companions}
        result |= layer
    return result
