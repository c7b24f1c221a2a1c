"""Files from the Hub, through its client. One question with a time limit decides whether the cache must serve."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import filter_repo_objects

from steadytrain.core.console import say, warn
from steadytrain.core.errors import InputError, without_token
from steadytrain.core.files import make_private, private_files, real_path

HUB_TIMEOUT = 10  # seconds. The client's own questions have no limit


class HubSnapshot:
    """One commit of a model's repository, in Hugging Face's cache. Creating one decides which commit."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None, token: str | None) -> None:
        self._name, self._revision, self._token = name, revision, token
        self._cache = real_path(Path(cache_dir or constants.HF_HUB_CACHE).expanduser())
        self._client = partial(snapshot_download, name, cache_dir=self._cache, token=token)
        self._has_downloaded = False
        self.outage: Exception | None = None
        self.files: list[str] = []  # of the commit; unknown in an outage
        try:
            info = HfApi(token=token).model_info(name, revision=revision, timeout=HUB_TIMEOUT)
        except Exception as error:
            self.outage = error
            self._folder = self._cached([], f"{name} is not a folder")
            if not constants.HF_HUB_OFFLINE:
                _warn_of_cached_copy(name, error)
        else:
            self.files = [file.rfilename for file in info.siblings or ()]
            self._folder = self._cache / repo_folder_name(repo_id=name, repo_type="model") / "snapshots" / str(info.sha)

    def fetch(self, patterns: Sequence[str], needed: Sequence[str]) -> Path:
        """Download the files that match `patterns`. Only those that also match `needed` are worth an error."""
        if self.outage:
            return self._cached(needed, f"A part of {self._name} is not cached")
        failure: Exception = ConnectionError()  # older clients return what they have, without a word
        if missing := self._missing(patterns):
            try:
                self._download(missing)
            except Exception as error:
                failure = error
        if missing := sorted(set(self._missing(patterns)) & set(self._missing(needed))):
            raise self._refusal(f"{missing[0]} of {self._name} is not cached", failure) from failure
        return self._folder

    def _missing(self, patterns: Sequence[str]) -> list[str]:
        names = filter_repo_objects(self.files, allow_patterns=list(patterns))
        return [name for name in names if not (self._folder / name).is_file()]

    def _download(self, names: list[str]) -> None:
        if not self._has_downloaded:
            say(f"Downloading {self._name} into {self._cache}.")
        # Asked for a branch, the client notes its commit for later outages. From then on we keep to that commit.
        revision = self._folder.name if self._has_downloaded else self._revision
        self._folder = Path(self._client(revision=revision, allow_patterns=list(map(escape, names))))
        self._has_downloaded = True

    def _cached(self, needed: Sequence[str], complaint: str) -> Path:
        assert self.outage
        try:
            folder = Path(self._client(revision=self._revision, allow_patterns=list(needed), local_files_only=True))
        except (OSError, ValueError) as error:
            raise self._refusal(complaint, self.outage) from error
        self._revision = folder.name
        return folder

    def _refusal(self, complaint: str, error: Exception) -> InputError:
        if constants.HF_HUB_OFFLINE:
            remedy = "HF_HUB_OFFLINE is set: run once without it, or check the name and --cache_dir."
        elif _is_outage(error):
            remedy = "The Hub is busy or out of reach: check the name and the connection, and try again."
        elif isinstance(error, OSError) and error.errno:
            remedy = f"It cannot be stored in {self._cache}: free some space or set --cache_dir."
        else:
            remedy = "Check the name and the revision; a gated or private model needs `hf auth login`."
        cause = without_token(error, self._token)
        return InputError(f"{complaint}, and cannot be fetched from the Hub. {remedy} {cause}")


def load_hub_dataset(name: str, token: str | None, load: Callable[[], Any]) -> Any:
    """Call `load`, which asks `datasets` for `name`. Alone, that waits on a silent Hub and fails on a busy one."""
    import datasets

    if name.startswith("hf://") or constants.HF_HUB_OFFLINE or datasets.config.HF_HUB_OFFLINE:
        with private_files():
            return load()
    try:
        is_private = HfApi(token=token).dataset_info(name, timeout=HUB_TIMEOUT).private
    except Exception as error:
        if _is_outage(error):  # `datasets` has the better words for any other answer
            with (
                contextlib.suppress(OSError, ValueError),  # it is not cached
                patch.object(constants, "HF_HUB_OFFLINE", True),
                patch.object(datasets.config, "HF_HUB_OFFLINE", True),
            ):
                cached = load()
                _warn_of_cached_copy(name, error)
                return cached
            raise
        is_private = True
    if not is_private:  # colleagues may share the copy of a public set
        return load()
    with private_files():
        splits = load()
    make_private(Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="dataset")))
    for file in (file for split in splits.values() for file in split.cache_files):  # an earlier run's are open
        make_private(Path(file["filename"]).parent)
    return splits


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: Exception) -> int | None:
    """Return the HTTP status behind an error, or None if the Hub did not answer."""
    responses = (getattr(cause, "response", None) for cause in _with_causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def _is_outage(error: Exception) -> bool:
    """Tell a failure that may pass from the Hub's own "no", and from a fault on this machine."""
    if status := _status(error):
        return status in (408, 429) or status >= 500
    # The client passes on the errors of whichever HTTP library it uses.
    libraries = (type(cause).__module__ for cause in _with_causes(error))
    return isinstance(error, ConnectionError) or any(name.startswith(("httpx", "requests")) for name in libraries)


def _warn_of_cached_copy(name: str, error: Exception) -> None:
    cause = f"HTTP {status}" if (status := _status(error)) else type(error).__name__
    warn(f"The Hub did not give {name} ({cause}), so the cached copy is used.")
