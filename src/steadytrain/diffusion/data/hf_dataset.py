"""Loading through the `datasets` library, which is slow to import and so is imported only when it is needed."""

import re
from pathlib import Path
from typing import Any

import pyarrow

from steadytrain.core.data.tables import Column
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder


def declares_data_files(folder: Path) -> bool:
    """Tell whether a data set card says which files make up the splits, which only `datasets` can follow."""
    card = folder / "README.md"
    return card.is_file() and bool(re.match(rb"---(?:(?!\n---).)*\nconfigs:", card.read_bytes(), re.DOTALL))


def load_image_dataset(
    name: str,
    config_name: str | None,
    data_dir: str | None,
    image_column: str,
    caption_column: str | None,
    cache_dir: str | None,
    token: str | None,
) -> tuple[Any, str, str | None]:
    """Give the train split, and the two columns as it spells them."""
    import datasets

    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?|hf://.*", name)
    source = name if is_hub_name else str(existing_folder(name, "--dataset_name"))
    try:
        if any(Path(source, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            splits = datasets.load_from_disk(source)
        else:
            splits = datasets.load_dataset(source, config_name, data_dir=data_dir, cache_dir=cache_dir, token=token)
    except Exception as error:  # the library passes on the errors of every format and transport beneath it
        cause = " ".join(str(part) for part in (error, error.__cause__) if part)
        raise InputError(
            f"--dataset_name: {name} cannot be loaded: {cause}\nCheck the name or path and --dataset_config_name; "
            "for a private or gated data set, run `hf auth login`."
        ) from error
    if isinstance(splits, dict) and "train" not in splits:
        raise InputError(f"--dataset_name: {name} has no split 'train', only: {', '.join(splits)}.")
    dataset = splits["train"] if isinstance(splits, dict) else splits
    if not len(dataset):
        raise InputError(f"--dataset_name: the train split of {name} has no rows.")

    schema = dataset.data.schema
    images = _dataset_field(schema, Column(image_column, "--image_column"), name)
    if not _holds_images(images.type):
        usable = ", ".join(repr(field.name) for field in schema if _holds_images(field.type)) or "none"
        raise InputError(
            f"--image_column: the column '{images.name}' of {name} holds {images.type}, not images. "
            f"Columns with images: {usable}."
        )
    if caption_column is None:
        return dataset, images.name, None
    captions = _dataset_field(schema, Column(caption_column, "--caption_column"), name)
    if pyarrow.types.is_struct(getattr(captions.type, "value_type", captions.type)):
        raise InputError(
            f"--caption_column: the column '{captions.name}' of {name} holds {captions.type}, not text. "
            f"Its columns are: {', '.join(map(repr, schema.names))}."
        )
    return dataset, images.name, captions.name


def _dataset_field(schema: pyarrow.Schema, column: Column, name: str) -> pyarrow.Field:
    if (position := column.find(schema.names, f"The data set {name}")) is None:
        raise column.absent(schema.names, f"The data set {name}")
    return schema.field(position)


def _holds_images(kind: pyarrow.DataType) -> bool:
    if pyarrow.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)
