"""Data sets opened by the `datasets` library, which is slow to import and so is imported only when it is needed."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow

from steadytrain.core.console import say
from steadytrain.core.data.walk import AbsentSplitError
from steadytrain.core.downloads import load_hub_dataset
from steadytrain.core.errors import InputError, without_token
from steadytrain.core.files import existing_folder, is_hub_name, make_private, stamp_of_files


def is_saved_dataset(name: str) -> bool:
    folder = os.path.expanduser(name)  # noqa: PTH111 - Path raises for an unknown user
    return any(Path(folder, marker).is_file() for marker in ("state.json", "dataset_dict.json"))


def declares_data_files(folder: Path) -> bool:
    """Tell whether a data set card says which files make up the splits, which only `datasets` can follow."""
    card = folder / "README.md"
    in_card = card.is_file() and re.match(rb"\s*---(?:(?!\n---).)*\nconfigs:", card.read_bytes(), re.DOTALL)
    return bool(in_card) or (folder / ".huggingface.yaml").is_file()


def locate_dataset(name: str, flag: str) -> Path | str:
    """Return a folder as a Path, and a name on the Hub as it is."""
    is_remote = name.startswith("hf://") or (is_hub_name(name) and not os.path.exists(name))  # noqa: PTH110
    return name if is_remote else existing_folder(name, flag)


def dataset_home(name: str, data_dir: str | None = None) -> Path | None:
    """Give the folder in which a local data set's relative paths start."""
    folders = (os.path.expanduser(Path(name, data_dir or "")), data_dir or "")  # noqa: PTH111
    return next((Path(folder).absolute() for folder in folders if os.path.isdir(folder)), None)  # noqa: PTH112


def linked_file(path: str, home: Path | None) -> str:
    """Find the file that a row names: in the data set's folder, or else from the working one, as `datasets` does."""
    beside = os.path.join(home, path.replace("\\", "/")) if home else path  # noqa: PTH118
    return beside if os.path.isfile(beside) else path  # noqa: PTH113


def is_text_type(kind: pyarrow.DataType) -> bool:
    return pyarrow.types.is_string(kind) or pyarrow.types.is_large_string(kind)


def split_name(split: str) -> str:
    """Reduce `train[:20%]` to `train`."""
    return split.partition("[")[0]


def rows_of_split(split: str, length: int) -> range:
    """Give the rows that `train`, `train[:20%]` or `train[10:-10]` means, rounded as `datasets` rounds."""
    if split == split_name(split):
        return range(length)
    import datasets

    try:
        (part,) = datasets.ReadInstruction.from_spec(split).to_absolute({split_name(split): length})
    except ValueError as error:
        raise AbsentSplitError(
            f"'{split}' is no split, and no part of one such as train[:20%] or train[100:]."
        ) from error
    return range(length)[part.from_ : part.to] or range(0)


def open_dataset_split(
    name: str,
    flag: str,
    split: str = "train",
    *,
    any_split: bool = False,
    config: str | None = None,
    data_dir: str | None = None,
    cache_dir: str | None = None,
    token: str | None = None,
    workers: int | None = None,
    text_encoding: str | None = None,
) -> Any:
    """Open a split, or part of one, on the Hub or on disk.

    What `Dataset.save_to_disk` wrote has no splits. It counts as 'train', or with `any_split` as the one asked for.
    """
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even local files' format to a server
    place = locate_dataset(name, flag)
    source = str(place.absolute()) if isinstance(place, Path) else place  # a bare `text` would mean a format
    is_saved = is_saved_dataset(source)
    if is_saved and config not in (None, "default"):
        raise InputError(
            f"{flag}: {name} was written by save_to_disk, and has no config '{config}'. Leave out "
            f"{flag.removesuffix('name')}config_name, or give 'default' for this data set."
        )
    if text_encoding:
        say(f"--text_encoding has no effect on {name}, which the `datasets` library reads.")
    with loading_errors(name, flag, token):
        if is_saved:
            splits = datasets.load_from_disk(str(place))
        else:
            choice = {"path": source, "name": config, "data_dir": data_dir, "token": token}
            if isinstance(place, Path) or os.path.isdir(data_dir or ""):  # noqa: PTH112
                cache_dir = _cache_for_local_files(choice, cache_dir)
            load = functools.partial(datasets.load_dataset, **choice, cache_dir=cache_dir, num_proc=workers)
            splits = load() if isinstance(place, Path) else load_hub_dataset(source, token, load)
    wanted = split_name(split)
    if not isinstance(splits, dict):
        splits = {wanted if any_split else "train": splits}
    if wanted == "all" and wanted not in splits:
        splits = {wanted: datasets.concatenate_datasets(list(splits.values()))}
    if wanted not in splits:
        raise AbsentSplitError(f"{flag}: {name} has no split '{wanted}', only: {', '.join(splits)}.")
    dataset = splits[wanted]
    rows = rows_of_split(split, len(dataset))
    return dataset if len(rows) == len(dataset) else dataset.select(rows)


@contextlib.contextmanager
def loading_errors(name: str, flag: str, token: str | None) -> Iterator[None]:
    is_local = isinstance(locate_dataset(name, flag), Path)
    try:
        yield
    except Exception as error:  # the library passes on the errors of every format and transport beneath it
        cause = " ".join(without_token(part, token) for part in (error, error.__cause__) if isinstance(part, Exception))
        if "codec can't decode" in cause or "Invalid encoding" in cause:
            raise InputError(f"{flag}: {name} has a table that is not UTF-8. Save it as UTF-8. {cause}") from error
        if "Dataset scripts are no longer supported" in cause:
            fetch = "" if is_local else f"run `hf download {name} --repo-type dataset --local-dir data`, "
            raise InputError(
                f"{flag}: {name} is loaded by a Python script, and the `datasets` library no longer runs those. Name a "
                f"copy in parquet, or {fetch}unpack the archives beside the table, and give that folder as {flag}."
            ) from error
        login = "" if is_local else "; for a private or gated data set, run `hf auth login`"
        raise InputError(
            f"{flag}: {name} cannot be loaded as a data set: {cause}\nCheck the name or path, and the config{login}."
        ) from error


def _cache_for_local_files(choice: dict[str, Any], cache_dir: str | None) -> str | None:
    """Choose a cache folder whose copy of the rows can only have come from these files as they are now.

    The library knows a folder with a card by its last name and the card alone, and other files by a time that copying
    can set back. A copy that it already has serves only where neither can mislead.
    """
    import datasets

    builder = datasets.load_dataset_builder(**choice, cache_dir=cache_dir)
    files = [file for split in (builder.config.data_files or {}).values() for file in split]
    record = Path(builder.cache_dir, "dataset_info.json")
    if record.is_file() and not declares_data_files(Path(choice["path"])):
        changed = max((Path(file).stat().st_ctime_ns for file in files if Path(file).exists()), default=0)
        if changed < record.stat().st_mtime_ns:
            return cache_dir
    root = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser()
    own = root / f"local-{stamp_of_files(files, '')}"
    for folder in (own, *root.glob("local-" + "[0-9a-f]" * 32)):  # earlier releases left theirs open
        make_private(folder)
    return str(own)
