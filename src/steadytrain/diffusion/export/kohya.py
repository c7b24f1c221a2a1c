"""Export an adapter in kohya's format, which ComfyUI and A1111 load.

A layer's path is joined with underscores behind a prefix for its model, and the layer has the tensors
`lora_down.weight`, `lora_up.weight` and `alpha`. A loader adds `alpha / rank * up @ down` to the layer's weight.
"""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from steadytrain.core.checkpoints.format import options_behind
from steadytrain.core.console import first_few, warn
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.files import write_atomically
from steadytrain.core.lora.format import AdapterFile, read_adapter
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.families.kohya_names import KohyaNames


def kohya_file_name(folder: Path) -> str:
    """Name the export, relative to the adapter's folder. The tools list adapters by file name."""
    return f"kohya/{folder.resolve().name}.safetensors"


def export_adapter(adapter: Path, destination: Path, families: Sequence[type[Family]], name: str | None = None) -> None:
    """Write an adapter, given as its file or the folder that holds it, to a .safetensors file.

    `name` says which of the families it is for, where the adapter does not.
    """
    source = read_adapter(adapter)
    if source.has_kohya_names:
        raise InputError(f"{source.path} is in kohya's format already.")
    if destination.suffix != ".safetensors":
        raise InputError(f"{destination} must end in .safetensors, or ComfyUI and A1111 will not list it.")
    if destination.exists() and destination.samefile(source.path):
        raise InputError(f"{destination} is the adapter itself. Export it under another name.")
    if broken := [key for key, tensor in source.tensors.items() if not tensor.isfinite().all()]:
        raise NumericalError(
            f"{source.path} has NaN or infinite values in {first_few(broken)}. Use an earlier checkpoint."
        )

    family = _family_of_adapter(source, families, name)
    if (names := family.kohya_names(source)) is None:
        raise InputError(f"{source.path} is for {family.title}, whose adapters cannot be exported.")
    data = safetensors.torch.save(_kohya_tensors(source, names, family.title), names.header or None)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(destination, data)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}.") from error
    if source.uses_dora:
        warn(
            "This is a DoRA adapter, and the tools normalise DoRA in their own ways: ComfyUI comes close to the "
            "trained model, and A1111 does not. For an exact match there, train without --use_dora."
        )
    if names.caveat:
        warn(names.caveat)


def _family_of_adapter(source: AdapterFile, families: Sequence[type[Family]], name: str | None) -> type[Family]:
    trained_with = options_behind(source.path)
    recorded, by_name = trained_with.get("family"), {family.name: family for family in families}
    if name and recorded and name != recorded:
        raise InputError(f"--family is {name}, but {source.path} was trained on {recorded}.")
    if name := name or recorded:
        if name not in by_name:
            raise InputError(f"There is no model family {name!r}. The families are {', '.join(by_name)}.")
        return by_name[name]
    if len(found := [family for family in by_name.values() if family.recognises_adapter(source, trained_with)]) == 1:
        return found[0]
    raise InputError(
        f"{source.path} adapts {first_few(list(source.alphas), 1)}, which does not show its model family. If it is "
        f"one of {', '.join(by_name)}, name it with --family. Adapters of other models cannot be exported."
    )


def _kohya_tensors(source: AdapterFile, names: KohyaNames, title: str) -> dict[str, torch.Tensor]:
    tensors, prefixes = dict[str, torch.Tensor](), names.prefixes
    for layer, alpha in source.alphas.items():
        role, _, path = layer.partition(".")
        if role not in prefixes:
            raise InputError(
                f"{source.path} adapts {layer}. Of {title}, only {first_few(list(prefixes))} can be exported."
            )
        down, up = (source.tensors[f"{layer}.lora_{half}.weight"] for half in "AB")
        if names.keeps_names:
            name = layer
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up * (alpha / len(down))}
        else:
            name = f"{prefixes[role]}_{names.renamed.get(layer, path).replace('.', '_')}"
            tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
            tensors[f"{name}.alpha"] = torch.tensor(alpha, dtype=torch.float32)
        if (magnitude := source.tensors.get(f"{layer}.lora_magnitude_vector")) is not None:
            # The shape tells loaders that there is one magnitude for each output, rather than for each input.
            tensors[f"{name}.dora_scale"] = magnitude.reshape(-1, *[1] * (down.dim() - 1))
    return tensors
