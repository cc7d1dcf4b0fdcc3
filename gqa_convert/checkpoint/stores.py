"""Where a source's files are: a folder, or one commit of a Hub repo."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

lazy from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

from gqa_convert import progress
from gqa_convert.checkpoint.header import check_dtype, read_header
from gqa_convert.checkpoint.tensors import LazyTensor
from gqa_convert.errors import RefusedError
from gqa_convert.validation import user_path
lazy from gqa_convert.checkpoint import hub_calls
lazy from gqa_convert.checkpoint.hub_calls import call_hub

TEMPLATE_FOLDER = "additional_chat_templates"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
CACHED_TIMEOUT = 10.0  # how long a cached model waits to hear of a newer commit
_WEIGHTS = re.compile(r"(model|pytorch_model)(?:-\d+-of-(\d+))?\.(safetensors|bin)")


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
        if (size := self.download_bytes(wanted)) > 10**8:
            progress.note(f"Downloading {size / 1e9:.1f} GB of {self.repo}.")
        # Not snapshot_download, which may return without the files when the Hub fails.
        download = partial(hf_hub_download, self.repo, revision=self.commit)
        with ThreadPoolExecutor(8) as pool:
            call_hub(lambda: list(pool.map(download, wanted)), self.repo)

    def file(self, name: str) -> Path:
        self.fetch([name])
        return self.folder / name

    def header(self, name: str) -> Mapping[str, LazyTensor]:
        """The tensors of a safetensors file, without downloading them."""
        if not self.lacks(name) or self.repo is None:
            return read_header(self.folder / name)
        parse = HfApi().parse_safetensors_file_metadata
        found = call_hub(partial(parse, self.repo, name, revision=self.commit), self.repo)
        for key, info in found.tensors.items():
            check_dtype(key, info.dtype)
        return {
            key: LazyTensor(info.dtype, tuple(info.shape)) for key, info in found.tensors.items()
        }


def open_store(location: str | Path, revision: str | None) -> FileStore:
    path = user_path(location)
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
    return _hub_or_cache(location, revision)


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


def open_hub_repo(repo: str, revision: str | None, retry: bool = True) -> FileStore:
    """The repo as the Hub lists it now, never as far as it happens to be cached."""

    def listed() -> FileStore:
        api, timeout = HfApi(), None if retry else CACHED_TIMEOUT
        info = api.model_info(repo, revision=revision, files_metadata=True, timeout=timeout)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        if "config.json" not in sizes:
            return FileStore(Path(), frozenset(sizes), repo)
        # Asking by the revision's name records its commit, for when the Hub is away.
        folder = Path(api.hf_hub_download(repo, "config.json", revision=revision)).parent
        if folder.name != info.sha:
            folder = Path(api.hf_hub_download(repo, "config.json", revision=info.sha)).parent
        return FileStore(folder, frozenset(sizes), repo, folder.name, sizes)

    return call_hub(listed, repo, retry=retry)


def _hub_or_cache(repo: str, revision: str | None) -> FileStore:
    unknown = f"{repo} is neither a folder nor a Hub model that you can read."
    try:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
    except errors.HFValidationError:
        raise RefusedError(unknown, "Check the name.") from None
    cached = _folder_store(Path(config).parent) if isinstance(config, str) else None
    whole = cached is not None and _is_whole(cached.names)
    try:
        return open_hub_repo(repo, revision, retry=not whole)
    except hub_calls.NoSuchRepoError as error:
        raise RefusedError(unknown, error.next_step) from error
    except (hub_calls.HubOfflineError, hub_calls.HubUnavailableError) as error:
        offline = isinstance(error, hub_calls.HubOfflineError)
        if cached and (whole or offline):
            progress.note(f"{error.cause} Using the cached files of commit {cached.commit}.")
            return cached
        if not cached and (offline or isinstance(error, hub_calls.HubUnreachableError)):
            raise RefusedError(
                f"{repo} is neither a folder nor in the cache, and the Hub cannot be reached.",
                "Check the name, the connection and HF_HUB_OFFLINE.",
            ) from error
        raise


def _is_whole(names: frozenset[str]) -> bool:
    """Whether cached files include a tokenizer and every shard of one set of weights."""
    sets = Counter(found.groups() for name in names if (found := _WEIGHTS.fullmatch(name)))
    return any(name.startswith(("tokenizer", "vocab")) for name in names) and any(
        total is None or (count == int(total) and f"{stem}.{suffix}.index.json" in names)
        for (stem, total, suffix), count in sets.items()
    )
