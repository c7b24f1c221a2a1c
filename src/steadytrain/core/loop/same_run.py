"""A resume is of the same run: on its base model, with its data, and from the adapter that it began with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.format import Checkpoint
from steadytrain.core.checkpoints.progress import Progress
from steadytrain.core.console import first_few, say
from steadytrain.core.data.fingerprints import changed_parts, fingerprint_weights, share_their_rows
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_checksum, is_hub_name, real_path
from steadytrain.core.lora.base_lora import read_base_lora
from steadytrain.core.lora.format import read_adapter
from steadytrain.core.options.fields import is_path_name
from steadytrain.core.options.resuming import learning_options
from steadytrain.core.options.shared import AdapterOptions, RunOptions

# Their changes are plain to see, or are announced in other words.
UNANNOUNCED_OPTIONS = ("resume_from_checkpoint", "output_dir", "dataloader_num_workers")
# These stand in for the fingerprints that older checkpoints lack.
BASE_FLAGS = ("pretrained_model_name_or_path", "model_name_or_path")
DATA_FLAGS = ("train_data_dir", "instance_data_dir", "dataset_name", "train_dataset_name", "dataset_config_name")
# A finished run may be given other values of these, as they ask for no other training.
HARMLESS_WHEN_FINISHED = (
    *("max_train_steps", "num_train_epochs", "early_stopping_patience", "keep_best", "load_best_model_at_end"),
    *("mixed_precision", "train_batch_size", "gradient_accumulation_steps", "skip_bad_samples", "text_encoding"),
    *("do_eval", "eval_steps", "eval_on_start", "max_eval_samples", "per_device_eval_batch_size"),
)
NEW_RUN = "For a new run, use another --output_dir."


def describe_inputs(progress: Progress, runtime: Runtime, resumed: Checkpoint | None) -> dict[str, Any]:
    """Return the records by which a later run can tell whether it has the same inputs."""
    options, samples = progress.options, progress.plan.samples
    records: dict[str, Any] = {
        "family": runtime.family,
        "data_fingerprint": samples.fingerprint(),
        "data_rows": samples.row_digests(),
        "model_fingerprint": fingerprint_weights({role: find() for role, find in runtime.weight_files.items()}),
    }
    if isinstance(options, AdapterOptions) and options.base_lora:
        records["base_lora_checksum"] = _adapter_checksum(options.base_lora)
    if resumed:
        records["init_lora_checksum"] = resumed.manifest and resumed.manifest.options.get("init_lora_checksum")
    elif isinstance(options, AdapterOptions) and options.init_lora:
        records["init_lora_checksum"] = _adapter_checksum(options.init_lora)
    return records


def require_same_start(options: RunOptions, resumed: Checkpoint) -> None:
    if isinstance(options, AdapterOptions):
        _require_same_init_lora(options, resumed)
        _require_same_base_lora(options, resumed)


def _require_same_base_lora(options: AdapterOptions, resumed: Checkpoint) -> None:
    """The trained adapter has learned on top of that one. Its file may move, as it is known by its content."""
    before, adapter = resumed.manifest.options if resumed.manifest else {}, read_base_lora(options)
    if (adapter and file_checksum(adapter.path)) != before.get("base_lora_checksum"):
        was, now = before.get("base_lora"), options.base_lora
        raise InputError(
            f"{resumed.path} was trained with {f'--base_lora {was}' if was else 'no --base_lora'}, and this run has "
            f"{'another file at that place' if was == now else now or 'none'}. To go on from its weights all the same, "
            "give it to --init_lora, with another --output_dir."
        )


def _require_same_init_lora(options: AdapterOptions, resumed: Checkpoint) -> None:
    """A checkpoint's weights take the place of `--init_lora`, so the flag may only repeat what the run began from."""
    if not options.init_lora or "init_lora" in options.inherited:
        return
    before = resumed.manifest.options if resumed.manifest else {}
    began, checksum = before.get("init_lora"), before.get("init_lora_checksum")
    path = real_path(Path(options.init_lora).expanduser())
    is_same_path = began == options.init_lora or (began and real_path(Path(began).expanduser()) == path)
    # The run does not need the file any more, and may itself have replaced one that lies in its folder.
    if is_same_path and not (checksum and path.exists() and not path.is_relative_to(real_path(resumed.path).parent)):
        return
    if not (checksum and path.exists() and checksum == _adapter_checksum(options.init_lora)):
        origin = "another file at that place" if is_same_path else began or "no adapter"
        raise InputError(
            f"--init_lora {options.init_lora} is not what the run in {resumed.path} began from, which was {origin}. "
            f"To continue that run, leave out --init_lora. {NEW_RUN}"
        )


def review_changes(progress: Progress, resumed: Checkpoint) -> bool:
    """List what has changed, or stop. Tell whether the checkpoint may be of another base or data set."""
    if resumed.manifest is None:  # another script wrote it, and recorded neither
        return True
    options, before = progress.options, resumed.manifest.options
    now = {**options.public_values(), **progress.records}
    flags = [flag for flag in options.public_values() if before.get(flag, now[flag]) != now[flag]]
    base, data = (changed_parts(before.get(key, {}), now[key]) for key in ("model_fingerprint", "data_fingerprint"))
    if not before.get("model_fingerprint"):
        base = _renamed(BASE_FLAGS, before, now)
    if not before.get("data_fingerprint"):
        data = _renamed(DATA_FLAGS, before, now)

    if not progress.steps_left and options.max_train_steps != 0:
        causes = ["the base model"] * bool(base) + [f"the data ({', '.join(data)})"] * bool(data)
        causes += [options.flag(name) for name in _training_options(options) if options.key(name) in flags]
        if causes:
            raise InputError(
                f"The run in {resumed.path} is finished, so this command would train nothing and leave its result as "
                f"it is, although it changes {first_few(causes)}. {NEW_RUN} To train that run on, raise "
                f"{options.flag('max_train_steps')}."
            )
    has_other_data = bool(data) and not _share_their_data(before, now, progress.sample_count, resumed)
    if (base or has_other_data) and options.resume_from_checkpoint == "latest":
        other = f"another base model ({', '.join(base)})" if base else f"other data ({', '.join(data)})"
        raise InputError(
            f"{resumed.path} was trained with {other}, so this command is not the same run. {NEW_RUN}"
            + f" To carry that run's weights over, name the checkpoint: --resume_from_checkpoint {resumed.path}"
            * resumed.has_optimizer
        )

    for flag in flags:
        if flag not in UNANNOUNCED_OPTIONS:
            say(f"  --{flag} was {before[flag]!r} and is now {now[flag]!r}.")
    for subject, parts in (("The data", data), ("The base model", base)):
        if parts:
            say(f"  {subject} has changed since step {resumed.step}: {', '.join(parts)}.")
    return bool(base or has_other_data)


def _training_options(options: RunOptions) -> list[str]:
    """Paths are left out, as what they hold is compared."""
    names = (name for name in learning_options(type(options)) if name in options.given_values)
    return [name for name in names if name not in HARMLESS_WHEN_FINISHED and not is_path_name(name)]


def _share_their_data(before: Mapping[str, Any], now: Mapping[str, Any], count: int, resumed: Checkpoint) -> bool:
    """Tell data that grew, shrank or was mended from data that is not the run's."""
    if "data_rows" in before:
        return share_their_rows(before["data_rows"], now["data_rows"])
    # Without the rows: data in the same place has been edited, unless all has changed but the number of samples.
    digests = before.get("data_fingerprint", {})
    is_replaced = resumed.manifest and resumed.manifest.samples == count and digests
    is_replaced = is_replaced and not digests.items() & now["data_fingerprint"].items()
    return not is_replaced and all(before.get(flag) == now.get(flag) for flag in DATA_FLAGS)


def _renamed(flags: tuple[str, ...], before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A folder that has kept its name, or is gone from its old place, may only have moved. Weights tell for certain."""

    def names_another(old: str, new: str) -> bool:
        if old != new and all(
            weights := [sorted(Path(name).expanduser().rglob("*.safetensors")) for name in (old, new)]
        ):
            return fingerprint_weights({"": weights[0]}) != fingerprint_weights({"": weights[1]})
        is_still_there = Path(old).expanduser().exists() or ("/" in old and is_hub_name(old))
        return is_still_there and Path(old).name != Path(new).name

    given = [flag for flag in flags if before.get(flag) and now.get(flag)]  # prepared data needs no name
    return [f"--{flag} was {before[flag]}" for flag in given if names_another(before[flag], now[flag])]


def _adapter_checksum(path: str) -> str:
    return file_checksum(read_adapter(Path(path).expanduser()).path)
