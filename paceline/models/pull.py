"""Resolves a reference to a GGUF file: as it is, downloaded, or converted."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlsplit

from huggingface_hub import get_token

from common.errors import SetupError
from common.model_file.gguf_header import GgufHeader
from common.model_file.shards import shard_names, shards_of
from paceline.models.cache import TEMPLATE_FILE, ModelCache
from paceline.models.client import Client, authorization
from paceline.models.convert import Checkpoint
from paceline.models.convert_tokenizer import NotConvertibleError, read_json
from paceline.models.download import download
from paceline.models.hub import HubRepository
from paceline.models.listing import pick_gguf
from paceline.models.llama_cpp_converter import LlamaCppCheckpoint, description_files, require_extra
from paceline.models.llama_cpp_source import find_converter
from paceline.models.ollama import find_stored
from paceline.models.reference import Folder, GgufFile, Image, Reference, Repository, Url
from paceline.models.registry import Registry
from paceline.settings.model import FetchSettings
from worker.backend.llama.quantize import QUANTS, quantize

CONVERTED_QUANT = "Q8_0"
_METADATA_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "model.safetensors.index.json"),
)
_DEFAULTS = FetchSettings(hf_token=None, model_tokens=None, offline=False)

_FindConverter = Callable[[], Path]

log = logging.getLogger(__name__)


def pull(reference: Reference, cache_dir: Path, fetching: FetchSettings = _DEFAULTS) -> Path:
    """Returns the path of the GGUF, or of its first shard. A cached model needs no network."""
    cache, source = ModelCache(cache_dir), source_of(reference) or ""
    converter = partial(find_converter, cache_dir, is_offline=fetching.offline)
    match reference:
        case GgufFile(path):
            pass
        case Folder():
            path = cache.get(source, partial(_convert, reference, converter))
        case Image("ollama") if stored := find_stored(reference):
            path = stored
        case _:
            path = cache.get(source, partial(_fetch, reference, fetching, converter), resumes=True)
    return _checked(path)


def packaged_template(reference: Reference, path: Path) -> Path | None:
    """The chat template that came with a pulled image, and replaces its GGUF's own."""
    template = path.with_name(TEMPLATE_FILE)
    return template if isinstance(reference, Image) and template.exists() else None


def source_of(reference: Reference) -> str | None:
    """A reference's name in the cache, or None for a file that is used in place."""
    if isinstance(reference, Folder):
        quant = _convertible(reference.quant, reference.path)
        return f"{reference.path}@{_fingerprint(reference.path)}:{quant}"
    return None if isinstance(reference, GgufFile) else reference.source


def files_in(folder: Path) -> list[str]:
    """Lists a checkpoint's files as a repository would."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _checked(path: Path) -> Path:
    shards = shards_of(path)
    for shard in shards:
        GgufHeader.read(shard)
    return shards[0]


def _fetch(
    reference: Repository | Url | Image,
    fetching: FetchSettings,
    converter: _FindConverter,
    scratch: Path,
) -> Path:
    if fetching.offline:
        raise SetupError(f"{reference.source} is not cached, and --offline forbids fetching it")
    hub_token = fetching.hf_token or get_token()
    if isinstance(reference, Repository):
        return _from_hub(reference, hub_token, converter, scratch)
    secrets = dict(fetching.model_tokens or {})
    if hub_token and not reference.source.startswith("http:"):
        secrets.setdefault("huggingface.co", hub_token)
    with closing(Client(secrets)) as client:
        if isinstance(reference, Image):
            path = Registry(client, reference).pull(scratch)
        else:
            path = _from_url(reference, client, scratch)
    try:
        return _checked(path)
    except SetupError as error:  # such as a page that asks to log in
        for shard in shards_of(path):
            shard.unlink()
        cause = str(error).replace(f"{scratch}/", "")
        raise SetupError(f"{reference.source} gave no model: {cause}") from None


def _from_url(url: Url, client: Client, scratch: Path) -> Path:
    address, names = urlsplit(url.address), shard_names(url.file)
    if url.secret:
        host = address.netloc.removesuffix({"https": ":443", "http": ":80"}[address.scheme])
        client.authorizations[host] = authorization(url.secret)
    for name in names:
        path = f"{address.path.rpartition('/')[0]}/{quote(name)}" if names[1:] else address.path
        digest = url.sha256 if name == url.file else None
        download(client, address._replace(path=path).geturl(), scratch / name, digest)
    return scratch / names[0]


def _from_hub(
    reference: Repository, token: str | None, converter: _FindConverter, scratch: Path
) -> Path:
    repository = HubRepository(reference.id, token, scratch)
    if reference.file and reference.file not in repository.files:
        raise SetupError(f"{reference.id} has no file {reference.file}")
    named = shard_names(reference.file) if reference.file else []
    if files := named or pick_gguf(repository.files, reference.quant):
        log.info("downloading %s from %s", files[0], reference.id)
        return repository.download(files)
    if "config.json" not in repository.files or not any(
        file.endswith(".safetensors") for file in repository.files
    ):
        ggufs = ", ".join(file for file in repository.files if file.endswith(".gguf"))
        if ggufs and not reference.quant:
            raise SetupError(
                f"{reference.id} has only companions of a model, such as draft heads; "
                f"-hff takes one all the same: {ggufs}"
            )
        if ggufs:
            raise SetupError(f"{reference.id} has no {reference.quant} GGUF; it has: {ggufs}")
        raise SetupError(f"{reference.id} has neither a GGUF nor safetensors weights")
    _check_quant(reference.quant)
    # The small files tell whether the model can be converted, before gigabytes are fetched.
    metadata = [file for file in _METADATA_FILES if file in repository.files]
    folder = repository.download(metadata).parent
    quant = _convertible(reference.quant, folder)
    checkpoint = _open(folder, reference.name, repository.files, converter)
    if isinstance(checkpoint, LlamaCppCheckpoint):
        repository.download(description_files(repository.files))
        checkpoint.check(quant, scratch)
    log.info("downloading the weights of %s", reference.id)
    repository.download(checkpoint.weight_files)
    return _write(checkpoint, quant, scratch)


def _convert(folder: Folder, converter: _FindConverter, scratch: Path) -> Path:
    checkpoint = _open(folder.path, folder.name, files_in(folder.path), converter)
    return _write(checkpoint, _convertible(folder.quant, folder.path), scratch)


def _open(
    folder: Path, name: str, files: list[str], converter: _FindConverter
) -> Checkpoint | LlamaCppCheckpoint:
    """Opens a checkpoint for Paceline's own converter if that takes it, or else for llama.cpp's."""
    try:
        return Checkpoint(folder, name)
    except NotConvertibleError as reason:
        require_extra(name, str(reason))
        log.info("using llama.cpp's converter for %s, since %s", name, reason)
        return LlamaCppCheckpoint(folder, name, files, converter())


def _write(checkpoint: Checkpoint | LlamaCppCheckpoint, quant: str, scratch: Path) -> Path:
    exact, quantized = scratch / "exact.gguf", scratch / "quantized.gguf"
    log.info("converting %s to GGUF, once", checkpoint.name)
    try:
        if isinstance(checkpoint, Checkpoint):
            checkpoint.write_gguf(exact)
        elif checkpoint.write_gguf(exact, quant):
            return exact.replace(quantized)
        pace = "about 20 s" if quant == CONVERTED_QUANT else "up to 90 s"
        log.info("quantizing to %s: %s per billion parameters on two cores", quant, pace)
        quantize(exact, quantized, quant)
    except BaseException:
        quantized.unlink(missing_ok=True)
        raise
    finally:
        exact.unlink(missing_ok=True)
    return quantized


def _convertible(quant: str | None, folder: Path) -> str:
    """The type to convert a checkpoint to. BERT's kin are small, and their vectors get compared
    with stored ones from other servers, so they stay exact."""
    _check_quant(quant)
    is_bert = not quant and "bert" in str(read_json(folder / "config.json").get("model_type"))
    return quant or ("F16" if is_bert else CONVERTED_QUANT)


def _check_quant(quant: str | None) -> None:
    if quant is not None and quant not in QUANTS:
        raise SetupError(f"cannot convert to {quant}; choose from {', '.join(QUANTS)}")


def _fingerprint(folder: Path) -> str:
    """A hash that changes when one of the folder's files does."""
    files = [*folder.glob("*.safetensors"), *(folder / name for name in _METADATA_FILES)]
    facts = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]
