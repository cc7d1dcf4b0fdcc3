"""Where a source's files are: a folder, or one commit of a Hub repo."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gqa_convert import progress
from gqa_convert.checkpoint.header import check_dtype, read_header
from gqa_convert.checkpoint.tensors import LazyTensor
from gqa_convert.errors import GqaError, RefusedError, first_line

TEMPLATE_FOLDER = "additional_chat_templates"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class FileStore:
    """Files in `folder`. With `remote`, some may have to be downloaded first."""

    folder: Path
    names: frozenset[str]
    repo: str | None = None
    commit: str | None = None
    remote: Mapping[str, int] | None = None  # size of each file on the Hub

    def lacks(self, name: str) -> bool:
        return self.remote is not None and name in self.names and not (self.folder / name).exists()

    def download_bytes(self, names: Sequence[str]) -> int:
        return sum((self.remote or {}).get(name, 0) for name in names if self.lacks(name))

    def fetch(self, names: Sequence[str]) -> None:
        wanted = [name for name in names if self.lacks(name)]
        if not wanted or self.repo is None:
            return
        from huggingface_hub import snapshot_download

        if (size := self.download_bytes(wanted)) > 10**8:
            progress.note(f"Downloading {size / 1e9:.1f} GB of {self.repo}.")
        with _hub_errors(self.repo):
            snapshot_download(self.repo, revision=self.commit, allow_patterns=wanted)

    def file(self, name: str) -> Path:
        self.fetch([name])
        return self.folder / name

    def header(self, name: str) -> Mapping[str, LazyTensor]:
        """The tensors of a safetensors file, without downloading them."""
        if not self.lacks(name) or self.repo is None:
            return read_header(self.folder / name)
        from huggingface_hub import parse_safetensors_file_metadata

        with _hub_errors(self.repo):
            found = parse_safetensors_file_metadata(self.repo, name, revision=self.commit)
        for key, info in found.tensors.items():
            check_dtype(key, info.dtype)
        return {
            key: LazyTensor(info.dtype, tuple(info.shape)) for key, info in found.tensors.items()
        }


def open_store(location: str | Path, revision: str | None) -> FileStore:
    path = Path(location).expanduser()
    if path.is_dir():
        if revision is not None:
            raise RefusedError(f"{path} is a folder, so it has no revisions.", "Drop --revision.")
        return _folder_store(path.resolve())
    if path.suffix.lower() == ".gguf":
        raise gguf_refusal(str(path))
    if path.exists():
        raise RefusedError(f"{path} is a file.", "Give the folder that holds config.json.")
    if isinstance(location, Path) or not HUB_ID.fullmatch(location):
        raise RefusedError(f"The folder {path} does not exist.", "Give a folder or a Hub id.")
    return _hub_store(location, revision)


def gguf_refusal(name: str) -> RefusedError:
    return RefusedError(
        f"{name} is a GGUF model.", "Convert the checkpoint it was made from, then make a new GGUF."
    )


def _folder_store(folder: Path) -> FileStore:
    names = {path.name for path in folder.iterdir()}
    names |= {f"{TEMPLATE_FOLDER}/{path.name}" for path in (folder / TEMPLATE_FOLDER).glob("*")}
    cached = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    if cached:
        repo = "/".join(folder.parent.parent.name.split("--")[1:])
        return FileStore(folder, frozenset(names), repo, folder.name)
    return FileStore(folder, frozenset(names))


def _hub_store(repo: str, revision: str | None) -> FileStore:
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import httpx

    with _hub_errors(repo):
        try:
            # This falls back to the cache offline, and it records the revision for that case.
            folder = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
        except RemoteEntryNotFoundError:
            return FileStore(
                Path(), frozenset(HfApi().list_repo_files(repo, revision=revision)), repo
            )
        try:
            files = HfApi().model_info(repo, revision=folder.name, files_metadata=True).siblings
        except (httpx.TransportError, ConnectionError):
            progress.note(
                f"The Hub cannot be reached, so only the cached files of {repo} are used."
            )
            return _folder_store(folder)
    sizes = {file.rfilename: file.size or 0 for file in files or []}
    return FileStore(folder, frozenset(sizes), repo, folder.name, sizes)


def network_errors() -> tuple[type[Exception], ...]:
    """What the Hub client, or its file transfer, raises when it gets no answer."""
    from huggingface_hub.utils import httpx

    return (httpx.TransportError, ConnectionError, TimeoutError)


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    unreadable: tuple[type[Exception], ...] = (errors.SafetensorsParsingError, *network_errors())
    try:
        yield
    except errors.GatedRepoError:
        raise RefusedError(
            f"{repo} is gated.", "Accept its terms on its Hub page, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise RefusedError(f"{repo} has no such revision.", "Check --revision.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, ValueError) as error:
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if answer is not None and answer.status_code >= 429:
            raise GqaError(f"The Hub answered {answer.status_code}.", "Try again later.") from error
        if answer is None and isinstance(error, errors.LocalEntryNotFoundError):
            raise RefusedError(
                f"{repo} is neither a folder nor in the cache, and the Hub cannot be reached.",
                "Check the name and the connection.",
            ) from error
        raise RefusedError(
            f"{repo} is neither a folder nor a Hub model that you can read.",
            "Check the name; for a private repo, run `hf auth login`.",
        ) from error
    except unreadable as error:
        raise GqaError(f"Reading {repo} failed: {first_line(error)}.", "Run again.") from error
