"""Export an adapter in kohya's format, which sd-scripts, ComfyUI and A1111 load."""

from collections.abc import Sequence
from pathlib import Path

from steadytrain.core.checkpoints.format import options_behind
from steadytrain.core.console import first_few, warn
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.lora.format import AdapterFile, read_adapter
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.kohya.format import write_kohya_file


def export_adapter(
    adapter: Path,
    destination: Path,
    families: Sequence[type[Family]],
    name: str | None = None,
    precision: str | None = None,
    trigger: str | None = None,
) -> None:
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
    names = write_kohya_file(source, family, destination, precision, trigger)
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
