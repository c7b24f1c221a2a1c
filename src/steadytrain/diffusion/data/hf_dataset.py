"""The columns of a `datasets` data set that hold the images and their captions."""

from typing import Any

import pyarrow

from steadytrain.core.data.library import open_dataset_split
from steadytrain.core.data.tables import Column
from steadytrain.core.errors import InputError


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
    dataset = open_dataset_split(
        name, "--dataset_name", config=config_name, data_dir=data_dir, cache_dir=cache_dir, token=token
    )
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
