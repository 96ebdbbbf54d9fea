"""Reads the models of -m, of the settings file and of the folder, and follows edits to them."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from common.errors import SetupError
from common.model_file.shards import shards_of
from paceline.commands import flags_by_command
from paceline.models.projectors import projector_beside
from paceline.models.reference import parse_reference
from paceline.settings.config_file import read_config, read_models
from paceline.settings.flags import flags_of, from_variables
from paceline.settings.model_names import model_names
from paceline.settings.precedence import merged
from paceline.settings.several_models import ResidenceSettings
from paceline.settings.values import expand
from paceline.settings.worker import WorkerSettings
from paceline.up.on_demand.folder import gguf_files, models_among

MODEL_FLAGS = [flag for g in (WorkerSettings, ResidenceSettings) for flag in flags_of(g).values()]
MODEL_VARIABLES = {flag.variable for flag in MODEL_FLAGS}
_WORKER_VARIABLES = {flag.variable for flag in flags_of(WorkerSettings).values()}
_ALIAS, _MODEL, _REPOSITORY = "PACELINE_ALIAS", "PACELINE_MODEL", "PACELINE_HF_REPO"
# Beside -m or -hf, these settings describe that model, and the others do not share them.
_OF_ONE_MODEL = {
    flags_of(WorkerSettings)[name].variable
    for name in (
        *("draft_model", "draft_repository", "projector", "loras", "scaled_loras"),
        *("chat_template", "chat_template_file", "embedding", "reranking", "pooling"),
    )
}

Stamps = dict[Path, tuple[int, int] | None]  # each file's size and time, or None if it is missing

log = logging.getLogger(__name__)


class Recipe(NamedTuple):
    """All that a model's worker depends on. A change to it replaces the worker."""

    variables: dict[str, str]
    files: Stamps


@dataclass(frozen=True)
class Declared:
    name: str
    aliases: tuple[str, ...]
    recipe: Recipe
    residence: ResidenceSettings
    is_found: bool  # in the folder

    @cached_property
    def settings(self) -> WorkerSettings:
        return from_variables(WorkerSettings, self.recipe.variables)


class Sources:
    def __init__(
        self, config: Path | None, folder: Path | None, overrides: Iterable[Mapping[str, str]]
    ) -> None:
        """`overrides` are the variables and flags, which come before the file's shared settings."""
        self._config, self._folder = config, folder and folder.absolute()
        self._overrides = list(overrides)
        self._fixed = self._fixed_settings()
        self._stamps: Stamps = {}
        # A table stays bound to the folder's file of its name, even while that file is missing.
        self._ever_found: dict[str, Path] = {}
        self.models = self._read()
        self._latest: dict[str, Declared] | str = self.models  # or why they cannot be read
        self._logged = ""

    def poll(self) -> None:
        """Updates `models`. A change counts once two polls in a row have seen it, so that a file is
        not taken in the middle of being written."""
        before = self._latest
        try:
            if (stamps := self._stamp_all(self.models)) != self._stamps:
                self._stamps, self._latest = stamps, self._read()
                self._check_edit(self._latest)
        except SetupError as error:
            self._stamps, self._latest = {}, str(error)  # so each poll tries again
        if isinstance(latest := self._latest, str):
            if latest == before != self._logged:
                log.error("%s; the models stay as they were", latest)
                self._logged = latest
        elif not isinstance(before, str):
            names = dict.fromkeys([*latest, *self.models])
            steady = {n: latest if latest.get(n) == before.get(n) else self.models for n in names}
            self.models = {name: its[name] for name, its in steady.items() if name in its}
            self._logged = ""

    def _check_edit(self, models: dict[str, Declared]) -> None:
        """Raises for a slip that would cost a model its place, and notes what an edit cannot do."""
        if not (models or self._folder):
            raise SetupError(f"{self._config} lists no model")
        for name in models.keys() & self.models.keys():
            reference = models[name].settings.reference
            if reference != self.models[name].settings.reference:
                parse_reference(reference or "")
        if (fixed := self._fixed_settings()) != self._fixed:
            changed = sorted({name for name, _ in fixed.items() ^ self._fixed.items()})
            keys = (name.removeprefix("PACELINE_").lower().replace("_", "-") for name in changed)
            log.warning("%s in %s takes effect at the next start", ", ".join(keys), self._config)
            self._fixed = fixed

    def _fixed_settings(self) -> dict[str, str]:
        return {name: text for name, text in self._shared().items() if name not in MODEL_VARIABLES}

    def _shared(self) -> dict[str, str]:
        from_file = read_config(self._config, "up", flags_by_command()) if self._config else {}
        return merged(from_file, *self._overrides)

    def _stamp_all(self, models: dict[str, Declared]) -> Stamps:
        paths = [self._config] if self._config else []
        paths += gguf_files(self._folder) if self._folder else []
        return _stamp([*paths, *(path for each in models.values() for path in each.recipe.files)])

    def _read(self) -> dict[str, Declared]:
        shared = {name: text for name, text in self._shared().items() if name in MODEL_VARIABLES}
        tables = read_models(self._config, MODEL_FLAGS) if self._config else {}
        found = models_among(gguf_files(self._folder), self._folder) if self._folder else {}
        self._ever_found |= found
        models = {}
        if shared.keys() & {_MODEL, _REPOSITORY}:
            name = _name_of_first(shared)
            models[name] = _declare(name, merged(shared, tables.pop(name, {})))
            shared = {n: t for n, t in shared.items() if n not in _OF_ONE_MODEL or t == "auto"}
        shared.pop(_ALIAS, None)
        named = (each[_MODEL] for each in (shared, *tables.values()) if _MODEL in each)
        taken = {expand(text).absolute() for text in named}
        found = {n: path for n, path in found.items() if n in tables or path not in taken}
        for name in dict.fromkeys([*tables, *found]):
            own = merged({_MODEL: str(self._ever_found.get(name, name))}, tables.get(name, {}))
            models.setdefault(name, _declare(name, merged(shared, own), name not in tables))
        _check_names(models)
        return models


def _name_of_first(variables: dict[str, str]) -> str:
    try:
        return model_names(from_variables(WorkerSettings, variables))[0]
    except SetupError:  # its file is missing, which its requests will be told
        return Path(variables.get(_MODEL) or variables[_REPOSITORY]).name.removesuffix(".gguf")


def _declare(name: str, variables: dict[str, str], is_found: bool = False) -> Declared:
    settings = from_variables(WorkerSettings, variables)
    if name.lower().startswith(("http://", "https://")):  # it may hold a password or a signature
        raise SetupError("every client sees a model's name, so give a URL as the table's `model`")
    if "," in name or not name or name != name.strip():
        raise SetupError(f"the model's name {name!r} must have no comma, and no space at its ends")
    if settings.rpc_servers:
        raise SetupError(f"{name} has --rpc, whose servers cannot be shared among several models")
    aliases = model_names(settings) if settings.alias else []
    own = {n: text for n, text in variables.items() if n in _WORKER_VARIABLES} | {_ALIAS: name}
    return Declared(
        name,
        tuple(alias for alias in aliases if alias != name and "," not in alias),
        Recipe(own, _stamp(_files_of(settings))),
        from_variables(ResidenceSettings, variables),
        is_found,
    )


def _files_of(settings: WorkerSettings) -> list[Path]:
    """The local files that a worker with these settings reads."""
    texts = settings.reference, settings.draft_reference, settings.projector
    named = [expand(text) for text in texts if text and "://" not in text]
    paths = [shard for path in named if path.suffix == ".gguf" for shard in shards_of(path)]
    is_local = paths and paths[0].parent == expand(settings.reference or "").parent
    if is_local and not (settings.projector or settings.no_projector):
        paths += filter(None, [projector_beside(paths[0])])
    paths += [*(settings.loras or ()), *(path for path, _ in settings.scaled_loras or ())]
    return [*paths, *filter(None, [settings.chat_template_file])]


def _stamp(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(OSError, ValueError):
            status = path.stat()
            stamps[path] = status.st_size, status.st_mtime_ns
    return stamps


def _check_names(models: dict[str, Declared]) -> None:
    """A file that lands in the folder cannot clash: its name takes over from an alias."""
    owners = {name: name for name, model in models.items() if not model.is_found}
    for model in models.values():
        for alias in model.aliases:
            if (owner := owners.setdefault(alias, model.name)) != model.name:
                raise SetupError(f"{alias} is a name of both {owner} and {model.name}")
