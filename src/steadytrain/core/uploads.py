"""Publish a run's result on the Hugging Face Hub: in private, and never over another run's unasked."""

import contextlib
import fnmatch
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from steadytrain.core.cards import is_users_text, public_name, with_checksum
from steadytrain.core.checkpoints.manifest import Manifest
from steadytrain.core.checkpoints.names import EXPORT_PATTERNS
from steadytrain.core.console import say, warn
from steadytrain.core.downloads import HUB_TIMEOUT
from steadytrain.core.errors import InputError, without_token
from steadytrain.core.files import write_atomically
from steadytrain.core.options.shared import RunOptions

CARD_FILE = "README.md"
RUN_ID_FILE = "steadytrain-run.txt"  # in the output folder and in the repository; where they agree, the run is one


class Upload:
    """Only the first rank uses this."""

    def __init__(self, options: RunOptions, continued: Manifest | None) -> None:
        """`continued` is the manifest of the run in the output folder, if this one goes on with that."""
        self._options, self._folder, self._continued = options, Path(options.output_dir), continued
        self._api, self._id_file = HfApi(token=options.hub_token), self._folder / RUN_ID_FILE
        self._owns_id_file = continued is not None

    def check(self) -> None:
        """Create the repository now, so that a bad name, token or destination does not wait for the end of the run."""
        if not self._options.push_to_hub:
            return
        try:
            self._open_repository()
        except InputError:
            raise
        except Exception as error:
            reason = without_token(error, self._options.hub_token)
            refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 403, 404)
            if refused or isinstance(error, HFValidationError):
                raise InputError(f"--push_to_hub: check --hub_model_id and your token. {reason}") from None
            warn(f"The Hub cannot be reached now; the upload will try again after training. {reason}")

    def check_as_new_run(self) -> None:
        """A run that is carried to another base or data set has no claim to the upload that it came from."""
        self._owns_id_file = False
        self.check()

    def forget_earlier_run(self) -> None:
        """A new run in the folder does not inherit its predecessor's upload."""
        self._id_file.unlink(missing_ok=True)

    def send(self, files: Iterable[str], card: Callable[[], str]) -> None:
        """Upload the card and exactly these files of the output folder, in one commit."""
        try:
            self._owns_id_file = True
            if not self._id_file.exists():
                write_atomically(self._id_file, f"{uuid.uuid4()}\n".encode())
            repository = self._open_repository()  # again, as another run may have ended first
            vars(self._options)["hub_repository"] = repository.id
            contents = {name: _without_local_paths(self._folder / name) for name in (*files, RUN_ID_FILE)}
            contents |= self._place_card(repository, with_checksum(card()))
            changes: list[Any] = [CommitOperationAdd(name, content) for name, content in contents.items()]
            changes += [CommitOperationDelete(name) for name in _earlier_exports(repository) - contents.keys()]
            self._api.create_commit(
                repository.id, changes, commit_message="Add the trained weights", parent_commit=repository.sha
            )
        except Exception as error:
            raise InputError(
                f"The upload failed, and the result is safe in {self._folder}. The same command with "
                "--resume_from_checkpoint latest uploads it without training again. "
                + without_token(error, self._options.hub_token)
            ) from None
        say(f"Uploaded to {repository.id}, which is {'private' if repository.private else 'public'}.")

    def _open_repository(self) -> Any:
        """Create it, or make sure that the one which exists may take the result. Return its description."""
        options, api = self._options, self._api
        is_private = options.hub_private_repo is not False
        with contextlib.suppress(HfHubHTTPError):  # creating has no time limit, and this question has
            api.model_info(options.repository, timeout=HUB_TIMEOUT)
        name = api.create_repo(options.repository, private=is_private, exist_ok=True).repo_id
        repository = api.model_info(name, timeout=HUB_TIMEOUT)
        is_empty = _file_names(repository) <= {".gitattributes", CARD_FILE}

        faults = []
        if not (is_empty or options.hub_model_id or self._is_own(repository)):
            faults.append(
                f"{name} already holds an upload that is not known to be this run's. Choose a new repository with "
                f"--hub_model_id, or give --hub_model_id {name} to replace it."
            )
        before = self._continued.options if self._continued else {}
        if is_private and repository.private is False:
            if is_empty and before.get("push_to_hub") and "hub_private_repo" not in before:
                api.update_repo_settings(name, private=True)  # the run created it, before private was the default
                say(f"{name} was public, and is now private.")
                repository.private = True
            else:
                faults.append(
                    f"{name} is public. Make it private in its settings on the Hub, or add --hub_private_repo false "
                    "to show everyone the result and its samples."
                )
        if faults:
            raise InputError(f"--push_to_hub: {' '.join(faults)}")
        return repository

    def _is_own(self, repository: Any) -> bool:
        has_id = self._owns_id_file and self._id_file.exists()
        return has_id and self._read(repository, RUN_ID_FILE) == self._id_file.read_bytes()

    def _place_card(self, repository: Any, card: bytes) -> dict[str, bytes]:
        """Write the card to the output folder, and return it for the commit, unless the user's text stands there."""
        if (path := self._folder / CARD_FILE).exists() and is_users_text(path.read_bytes()):
            say(f"{path} stays as it is, and is not uploaded.")
        else:
            write_atomically(path, card)
        if is_users_text(self._read(repository, CARD_FILE)):
            say(f"The {CARD_FILE} of {repository.id} stays as it is.")
            return {}
        return {CARD_FILE: card}

    def _read(self, repository: Any, name: str) -> bytes:
        if name not in _file_names(repository):
            return b""
        with tempfile.TemporaryDirectory() as cache:
            path = self._api.hf_hub_download(repository.id, name, revision=repository.sha, cache_dir=cache)
            return Path(path).read_bytes()


def _file_names(repository: Any) -> set[str]:
    return {file.rfilename for file in repository.siblings or ()}


def _earlier_exports(repository: Any) -> set[str]:
    """They would pass for the new result's, and the repository's history keeps them. Only a run's upload has any."""
    names = _file_names(repository)
    return {name for pattern in EXPORT_PATTERNS for name in fnmatch.filter(names, pattern) if RUN_ID_FILE in names}


def _without_local_paths(path: Path) -> Path | bytes:
    """The libraries note in a config where they loaded the model from, and a base model's configs come along."""
    if not path.name.endswith(("config.json", "model_index.json")):
        return path

    def cleaned(entries: dict[str, Any]) -> dict[str, Any]:
        places = (key for key in entries if key.endswith(("name_or_path", "_file")) and isinstance(entries[key], str))
        return entries | {key: public_name(entries[key]) for key in places}

    text = path.read_bytes()
    config = json.loads(text, object_hook=cleaned)
    return path if config == json.loads(text) else json.dumps(config, indent=2).encode()
