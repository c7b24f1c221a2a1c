"""Files from the Hub: one question for the commit, then only what the cache lacks. The cache serves in an outage."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from steadytrain.core.console import say, warn
from steadytrain.core.errors import InputError, without_token
from steadytrain.core.files import write_atomically

HubAnswer = TypeVar("HubAnswer")

RETRY_PAUSES = (1, 2, 4, 8)
# Seconds within which a failed request is made again.
HUB_PATIENCE = 30
HUB_PATIENCE_WITH_CACHE = 3
LONGEST_HUB_WAIT = 10


def hub_timeout(patience: float = 0) -> float:
    """Seconds to wait for one answer. HF_HUB_ETAG_TIMEOUT is often set to for ever, for the sake of slow mirrors."""
    return min(constants.HF_HUB_ETAG_TIMEOUT, max(patience, LONGEST_HUB_WAIT))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def hub_status(error: Exception) -> int | None:
    """Return the HTTP status behind an error, or None if the Hub did not answer."""
    responses = (getattr(cause, "response", None) for cause in _with_causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def is_hub_outage(error: Exception) -> bool:
    """Tell a failure that may pass from the Hub's own "no", and from a fault on this machine."""
    if constants.HF_HUB_OFFLINE:
        return False
    if status := hub_status(error):
        return status in (408, 429) or status >= 500
    # The Hub client passes on the errors of whichever HTTP library it uses.
    return any(type(cause).__module__.startswith(("httpx", "requests")) for cause in _with_causes(error))


def with_retries(request: Callable[[], HubAnswer], patience: float) -> HubAnswer:
    deadline = time.monotonic() + patience
    for pause in RETRY_PAUSES:
        try:
            return request()
        except Exception as error:
            if not is_hub_outage(error) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
    return request()


def warn_of_cached_copy(name: str, error: Exception) -> None:
    cause = f"HTTP {status}" if (status := hub_status(error)) else type(error).__name__
    warn(f"The Hub did not give {name} ({cause}), so the cached copy is used.")


@contextlib.contextmanager
def download_bars_in_logs() -> Iterator[None]:
    """The Hub client draws its bars on a terminal only, unless this variable has this value."""
    was_set = "TQDM_POSITION" in os.environ
    os.environ.setdefault("TQDM_POSITION", "-1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["TQDM_POSITION"]


@contextlib.contextmanager
def library_setting(module: ModuleType, name: str, value: object) -> Iterator[None]:
    """Change a setting that a library has read from the environment when it was imported."""
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def load_hub_dataset(name: str, token: str | None, load: Callable[[], HubAnswer]) -> HubAnswer:
    """Call `load`, which asks `datasets` for `name`. Alone, that waits on a silent Hub and fails on a busy one."""
    import datasets

    def online(patience: float) -> HubAnswer:
        if not name.startswith("hf://") and not constants.HF_HUB_OFFLINE and not datasets.config.HF_HUB_OFFLINE:
            try:
                HfApi(token=token).dataset_info(name, timeout=hub_timeout(patience))
            except Exception as error:
                if is_hub_outage(error):  # `datasets` has the better words for any other answer
                    raise
        with download_bars_in_logs():
            return load()

    try:
        return with_retries(lambda: online(HUB_PATIENCE_WITH_CACHE), HUB_PATIENCE_WITH_CACHE)
    except Exception as error:
        if not is_hub_outage(error):
            raise
        with (
            contextlib.suppress(OSError, ValueError),  # it is not cached
            library_setting(constants, "HF_HUB_OFFLINE", True),
            library_setting(datasets.config, "HF_HUB_OFFLINE", True),
        ):
            cached = load()
            warn_of_cached_copy(name, error)
            return cached
    return with_retries(lambda: online(HUB_PATIENCE), HUB_PATIENCE)


class HubSnapshot:
    """One commit of a model's repository, in Hugging Face's cache. Creating one settles which commit."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None, token: str | None) -> None:
        self._name, self._revision, self._token = name, revision or "main", token
        self._cache = Path(os.path.realpath(Path(cache_dir or constants.HF_HUB_CACHE).expanduser()))
        self._home = self._cache / repo_folder_name(repo_id=name, repo_type="model")
        self._reference = self._home / "refs" / self._revision
        self._is_announced = False
        self._outage: Exception | None = None
        # Whether `_files` are all that the commit has, rather than all that happen to be cached.
        self.is_listed = True

        self.commit = self._reference.read_text().strip() if self._reference.is_file() else self._revision
        is_cached = self.folder.is_dir()
        try:
            self.commit, self._files = self._ask(self._revision, HUB_PATIENCE_WITH_CACHE if is_cached else HUB_PATIENCE)
        except Exception as error:
            if not is_cached:
                raise self._refusal(error) from error
            if not constants.HF_HUB_OFFLINE:
                warn_of_cached_copy(name, error)
            self._outage = error
            self._files = self._remembered_files()

    @property
    def folder(self) -> Path:
        return self._home / "snapshots" / self.commit

    def fetch(self, patterns: Sequence[str], needed: Sequence[str]) -> Path:
        """Download the files that match `patterns`. Only those that match `needed` are worth an error or a wait."""
        for name in self._files:
            if _matches_any(name, patterns) and not (self.folder / name).is_file():
                if _matches_any(name, needed):
                    self._download(name, HUB_PATIENCE)
                elif not self._outage:
                    with contextlib.suppress(InputError):
                        self._download(name, HUB_PATIENCE_WITH_CACHE)
        if not self._outage and self.folder.is_dir():
            self._remember()
        return self.folder

    def _ask(self, revision: str, patience: float) -> tuple[str, list[str]]:
        api, timeout = HfApi(token=self._token), hub_timeout(patience)
        info = with_retries(lambda: api.model_info(self._name, revision=revision, timeout=timeout), patience)
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    def _download(self, name: str, patience: float) -> None:
        def request() -> str:
            return hf_hub_download(self._name, name, revision=self.commit, cache_dir=self._cache, token=self._token)

        try:
            if self._outage:  # on a silent Hub, a download takes minutes to give up
                self._ask(self.commit, patience)
                self._outage = None
            if not self._is_announced:
                say(f"Downloading {self._name} into {self._cache}.")
                self._is_announced = True
            with download_bars_in_logs():
                with_retries(request, patience)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise InputError(
                    f"{name} of {self._name} cannot be stored in {self._cache}: {error.strerror}. Free some space or "
                    "set --cache_dir."
                ) from error
            raise self._refusal(error, name) from error

    @cached_property
    def _listing(self) -> Path:
        return self._home / "steadytrain" / f"{self.commit}.json"

    def _remember(self) -> None:
        """Note the branch's commit, as the Hub client does not for a download by commit, and the commit's files."""
        notes = {self._listing: json.dumps(self._files)} if self.is_listed else {}
        notes |= {self._reference: self.commit} if self._revision != self.commit else {}
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            for path, text in notes.items():
                if not path.is_file() or path.read_text() != text:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, text.encode())

    def _remembered_files(self) -> list[str]:
        try:
            return json.loads(self._listing.read_bytes())
        except (OSError, ValueError):  # another tool filled the cache
            self.is_listed = False
            return []

    def _refusal(self, error: Exception, file_name: str | None = None) -> InputError:
        subject = f"{file_name} of {self._name} is not cached" if file_name else f"{self._name} is not a folder"
        if constants.HF_HUB_OFFLINE:
            remedy = "HF_HUB_OFFLINE is set: run once without it, or check the name and --cache_dir."
        elif is_hub_outage(error):
            remedy = "The Hub is busy or out of reach: check the name and the connection, and try again."
        else:
            remedy = "Check the name and the revision; a gated or private model needs `hf auth login`."
        return InputError(
            f"{subject}, and cannot be fetched from the Hub. {remedy} {without_token(error, self._token)}"
        )


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
