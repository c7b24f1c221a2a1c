"""Publish a run's result, with a model card, on the Hugging Face Hub."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from steadytrain.core.console import say, warn
from steadytrain.core.downloads import HUB_TIMEOUT
from steadytrain.core.errors import InputError, without_token
from steadytrain.core.files import write_atomically
from steadytrain.core.options.shared import RunOptions


def check_hub_access(options: RunOptions) -> None:
    """Create the repository now, so that a bad name or token does not wait for the end of the run."""
    try:
        _require_an_answer(options)
        _create_repository(options)
    except Exception as error:
        reason = without_token(error, options.hub_token)
        refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 403, 404)
        if refused or isinstance(error, HFValidationError):
            raise InputError(f"--push_to_hub: check --hub_model_id and your token. {reason}") from None
        warn(f"The Hub cannot be reached now; the upload will try again after training. {reason}")


def upload_result(options: RunOptions, files: Iterable[str], card: str) -> None:
    """Upload the card and exactly these files of the output folder, in one commit."""
    folder = Path(options.output_dir)
    try:
        write_atomically(folder / "README.md", card.encode(errors="replace"))
        _require_an_answer(options)
        repository = _create_repository(options)
        additions = [CommitOperationAdd(name, folder / name) for name in (*files, "README.md")]
        HfApi(token=options.hub_token).create_commit(repository, additions, commit_message="Add the trained weights")
    except Exception as error:
        raise InputError(
            f"The upload failed, and the result is safe in {folder}. The same command with --resume_from_checkpoint "
            f"latest uploads it without training again. {without_token(error, options.hub_token)}"
        ) from None
    say(f"Uploaded to {repository}.")


def model_card(title: str, base_model: str, sections: Iterable[str], metadata: Mapping[str, Any]) -> str:
    """Assemble a card. Users' text belongs in `metadata`, or in a section through `verbatim`."""
    # A local path is private, and the Hub refuses it as a base model.
    on_hub = not Path(base_model).expanduser().exists()
    header = ModelCardData(base_model=base_model if on_hub else None, **metadata).to_yaml()
    origin = f"Trained with steadytrain from:\n\n{verbatim(base_model if on_hub else Path(base_model).name)}"
    return "\n\n".join([f"---\n{header}\n---", f"# {title}", origin, *sections]) + "\n"


def verbatim(text: str, language: str = "text") -> str:
    """Fence text so that nothing in it is read as Markdown or HTML."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _repository_name(options: RunOptions) -> str:
    return options.hub_model_id or Path(options.output_dir).resolve().name


def _require_an_answer(options: RunOptions) -> None:
    """Creating a repository has no time limit, and this question has. Any answer will do."""
    with contextlib.suppress(HfHubHTTPError):
        HfApi(token=options.hub_token).model_info(_repository_name(options), timeout=HUB_TIMEOUT)


def _create_repository(options: RunOptions) -> str:
    return HfApi(token=options.hub_token).create_repo(_repository_name(options), exist_ok=True).repo_id
