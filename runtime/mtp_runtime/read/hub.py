"""Checkpoints on the Hugging Face Hub: which files are needed, and getting them."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from mtp_kernels.errors import MtpError, MtpWarning

from ..files import read_json
from ..head_kinds import kind_in_config
from ..keys import Keys
from ..tokenizer import TOKENIZER_FILES, VOCABULARY_FILES
from .config_json import parse_config
from .drafter_folder import read_design
from .gguf_names import choose_gguf, gguf_models, head_file_for, split_parts
from .safetensors_file import parse_header
from .safetensors_layout import INDEX, head_file_names, shard_names, sidecar_name
from .safetensors_names import is_head, is_vision

Purpose = Literal["model", "head", "everything"]
_HEADER_BYTES = 2**25  # at most; a GGUF header with a real vocabulary takes about a third of this


@dataclass(frozen=True)
class HubId:
    repo: str
    revision: str | None
    gguf: str  # part of a GGUF file's name


@contextmanager
def _explained(source: HubId) -> Iterator[None]:
    repo = source.repo
    try:
        yield
    except errors.GatedRepoError as error:
        raise MtpError(
            f"{repo} is gated; accept its terms at huggingface.co/{repo}, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise MtpError(f"{repo} has no revision {source.revision!r}; check what follows the @") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise MtpError(
            f"{repo} is neither a local path nor a model on the Hugging Face Hub; check the spelling, "
            "or run `hf auth login` if it is private"
        ) from error
    except MtpError:
        raise
    except Exception as error:  # the HTTP client, and so its exceptions, differ between hub versions
        raise MtpError(
            f"cannot get {repo} from the Hugging Face Hub ({error!s:.160}); check the name or try again"
        ) from error


def _cached(source: HubId) -> Path:
    """The snapshot folder of an earlier download."""
    try:
        # With no file wanted, a snapshot that lacks some of the repository's will do.
        return Path(
            hub.snapshot_download(source.repo, revision=source.revision, local_files_only=True, allow_patterns=[])
        )
    except errors.LocalEntryNotFoundError:
        raise MtpError(
            f"{source.repo} is not a local path or in the cache, and the Hugging Face Hub cannot be reached (offline); "
            "connect, unset HF_HUB_OFFLINE, or give a local folder"
        ) from None


def _listing(source: HubId) -> list[str] | None:
    """The repository's files, or None when offline."""
    try:
        info = hub.model_info(source.repo, revision=source.revision, timeout=20)
    except (errors.HfHubHTTPError, errors.HFValidationError):
        raise
    except Exception:
        return None
    return [file.rfilename for file in info.siblings or []]


def _download(source: HubId, names: Collection[str]) -> Path:
    """Fetches the files, each with its own progress on standard error. Returns the snapshot folder."""
    paths = {name: Path(hub.hf_hub_download(source.repo, name, revision=source.revision)) for name in names}
    name, path = paths.popitem()
    return path.parents[name.count("/")]


def _range(source: HubId, name: str, start: int, length: int) -> bytes:
    url = hub.hf_hub_url(source.repo, name, revision=source.revision)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
    content = bytearray()
    with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        hf_raise_for_status(response)
        skip = 0 if response.status_code == 206 else start  # a mirror may ignore the range
        for piece in response.iter_bytes():
            content += piece[skip:]
            skip = max(0, skip - len(piece))
            if len(content) >= length:
                break
    return bytes(content[:length])


def _sketch(source: HubId, name: str, folder: Path) -> None:
    """Writes a sparse copy of a weights file, holding only its header and the head's norms."""
    size = hub.get_hf_file_metadata(hub.hf_hub_url(source.repo, name, revision=source.revision)).size or 0
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("w+b") as copy:
        if name.endswith(".safetensors"):
            length = min(int.from_bytes(_range(source, name, 0, 8), "little"), _HEADER_BYTES)
            copy.write(_range(source, name, 0, 8 + length))
            copy.seek(0)
            entries = parse_header(copy, size, Path(source.repo, name)).entries
            for tensor, entry in entries.items():
                if "norm" in tensor and ("fc.weight" in entries or is_head(tensor)):
                    copy.seek(entry.start)
                    copy.write(_range(source, name, entry.start, min(entry.nbytes, _HEADER_BYTES)))
        else:
            copy.write(_range(source, name, 0, min(size, _HEADER_BYTES)))
        copy.truncate(size)


def _weight_files(folder: Path, present: Collection[str], purpose: Purpose) -> list[str]:
    settings = Keys(read_json(folder / "config.json", optional=True), folder / "config.json")
    if kind_in_config(settings):
        if purpose == "model":
            raise MtpError("that repository holds only a head; pass it as --head, and its target as --model")
        read_design(settings)  # refuses what cannot run before its weights are fetched
        if not (files := shard_names(folder, present, lambda name: True)):
            raise MtpError("that repository has no model.safetensors; name another (PyTorch .bin files are not read)")
        return files
    if purpose == "head":
        return head_file_names(folder, settings, present)
    parse_config(settings.values, settings.origin)  # refuses what cannot run before its weights are fetched
    sidecar = sidecar_name(settings, present)
    return shard_names(folder, present, lambda name: not is_vision(name)) + ([sidecar] if sidecar else [])


def _chosen_gguf(source: HubId, present: list[str], purpose: Purpose) -> str:
    """The GGUF file that is meant, or nothing if the model is in safetensors."""
    has_safetensors = any(name.endswith(".safetensors") for name in present)
    if not source.gguf and (has_safetensors or not gguf_models(present)):
        return ""
    return choose_gguf(present, source.gguf, purpose == "head", source.repo, f"name one as {source.repo}:NAME")


def _from_cache(source: HubId, purpose: Purpose) -> Path:
    folder = _cached(source)
    return folder / _chosen_gguf(source, [path.relative_to(folder).as_posix() for path in folder.rglob("*")], purpose)


def fetch(source: HubId, purpose: Purpose, sketch_in: Path | None = None) -> Path:
    """A local folder or GGUF file. With `sketch_in`, weights are not downloaded but sketched there."""
    with _explained(source):
        try:
            listing = _listing(source)
            return _from_cache(source, purpose) if listing is None else _from_hub(source, listing, purpose, sketch_in)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            with suppress(MtpError):
                if (cached := _from_cache(source, purpose)).is_file() or any(cached.rglob("*.safetensors")):
                    status = getattr(getattr(error, "response", None), "status_code", "with an error")
                    notice = f"the Hugging Face Hub answered {status} for {source.repo}, so its cached copy is used"
                    warnings.warn(notice, MtpWarning, stacklevel=2)
                    return cached
            raise


def fetch_config(source: HubId) -> Path | None:
    """A folder with the repository's `config.json`. None if that fails, which `fetch` would explain."""
    with suppress(MtpError), _explained(source):
        return _download(source, ["config.json"])
    return None


def fetch_more(source: HubId, names: Collection[str]) -> None:
    """Adds to a snapshot those of the files that its repository has. Offline, it does nothing."""
    with _explained(source):
        if wanted := set(names).intersection(_listing(source) or ()):
            _download(source, wanted)


def _from_hub(source: HubId, present: list[str], purpose: Purpose, sketch_in: Path | None) -> Path:
    chosen = _chosen_gguf(source, present, purpose)
    small: list[str] = []
    if chosen:
        beside = head_file_for(chosen, present)
        weights = split_parts(chosen) + (split_parts(beside) if beside else [])
    elif "config.json" not in present:
        raise MtpError(f"{source.repo} has no config.json and no GGUF file; name a repository that holds a model")
    else:
        small = [name for name in ("config.json", INDEX) if name in present]
        weights = _weight_files(_download(source, small), present, purpose)
        extras = (
            *TOKENIZER_FILES,
            "generation_config.json",
            *(() if "tokenizer.json" in present else VOCABULARY_FILES),
        )
        small += [name for name in present if purpose == "everything" or (purpose == "model" and name in extras)]
    if not weights:
        wanted = "MTP head" if purpose == "head" else "safetensors weights"
        raise MtpError(f"{source.repo} holds no {wanted}; name another repository")
    if sketch_in is None:
        return _download(source, dict.fromkeys(small + weights)) / chosen
    sketch_in.mkdir(parents=True, exist_ok=True)
    for name in small:
        (sketch_in / name).symlink_to(_download(source, [name]) / name)
    for name in weights:
        _sketch(source, name, sketch_in)
    return sketch_in / chosen
