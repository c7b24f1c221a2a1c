"""Bring an adapter that any trainer wrote into diffusers' names. kohya's do not show where the dots were."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from steadytrain.core.console import first_few, say
from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import AdapterFile, canonical_adapter_key
from steadytrain.core.lora.layers import layer_shapes
from steadytrain.core.lora.merging import fitted_layers
from steadytrain.diffusion.kohya.names import OriginalLayer

# A name without any of these prefixes is one of the denoiser's too.
ENCODER_PREFIXES = {
    "text_encoder_2": r"text_encoder_2\.|lora_te2_|text_encoders\.clip_g\.transformer\.",
    "text_encoder": r"text_encoder\.|lora_te1?_|text_encoders\.clip_l\.transformer\.",
}
DENOISER_PREFIX = r"(model\.)?diffusion_model\.|unet\.|transformer\.|lora_unet_|lora_transformer_|lycoris_"
DIFFUSERS_ROLE = re.compile(r"(unet|transformer|text_encoder(_\d)?)\.")
Shapes = Mapping[str, Sequence[int]]


def fitted_adapter(model: Any, adapter: AdapterFile) -> AdapterFile:
    """Translate an adapter for a family's model, and check each layer of it. No weights are loaded."""
    adapter = in_diffusers_names(model, adapter)
    if foreign := [role for role in adapter.roles if role not in (model.denoiser_role, *model.clip_roles)]:
        raise InputError(
            f"{adapter.path} adapts {first_few(foreign)}, so it is not for {model.title}, or adapts a text encoder "
            "other than CLIP."
        )
    for role in adapter.roles:
        fitted_layers(adapter, role, layer_shapes(model.pipeline.on_meta(role)))
    return adapter


def in_diffusers_names(model: Any, adapter: AdapterFile) -> AdapterFile:
    """An unknown layer is refused, unless its name begins with a role. That one is left for the check of the fit."""
    layers_of = functools.cache(functools.partial(_known_layers, model))
    translated, unknown = list[tuple[str, dict[str, Tensor], float]](), []
    for name, alpha in adapter.alphas.items():
        role, path = _role_and_path(name, model.denoiser_role)
        shapes, known = layers_of(role)
        if path in known:
            parts = _split_layer(adapter.tensors_of(name), known[path], shapes)
            translated += [(canonical_adapter_key(f"{role}.{part}"), own, alpha) for part, own in parts]
        elif role in model.clip_roles and path == "text_projection":
            say(f"{name} of {adapter.path} is left out, as {model.title} reads that encoder without its projection.")
        elif DIFFUSERS_ROLE.match(name):
            translated.append((name, adapter.tensors_of(name), alpha))
        else:
            unknown.append(name)
    if unknown or not translated:
        raise InputError(
            f"{adapter.path} adapts {first_few(unknown or list(adapter.alphas), 2)}, which this {model.title} model "
            "has not or cannot adapt. It may be for another base model"
        )
    return adapter.with_layers(translated)


def with_roles(adapter: AdapterFile) -> AdapterFile:
    """Without a model at hand: the file of a lone denoiser, from peft or `save_lora_adapter`, names no role."""
    for role, blocks in (
        ("unet", r"(down_blocks|mid_block|up_blocks)\."),
        ("transformer", r"(single_)?transformer_blocks\."),
    ):
        if any(re.match(blocks, name) for name in adapter.alphas):
            return adapter.with_layers(
                (name if DIFFUSERS_ROLE.match(name) else f"{role}.{name}", adapter.tensors_of(name), alpha)
                for name, alpha in adapter.alphas.items()
            )
    return adapter


def _role_and_path(name: str, denoiser_role: str) -> tuple[str, str]:
    for role, prefix in (*ENCODER_PREFIXES.items(), (denoiser_role, DENOISER_PREFIX)):
        if match := re.match(prefix, name):
            return role, _flat(name[match.end() :])
    return denoiser_role, _flat(name)


def _flat(path: str) -> str:
    """Whether CLIP has a level `text_model` depends on its class and on the version of transformers."""
    return path.replace(".", "_").removeprefix("text_model_")


def _known_layers(model: Any, role: str) -> tuple[Shapes, dict[str, OriginalLayer]]:
    """Give the shapes of a part's layers, and the layers under each name that a file may have for them."""
    if role not in (model.denoiser_role, *model.clip_roles):
        return {}, {}
    shapes = layer_shapes(part := model.pipeline.on_meta(role))
    known = {name: OriginalLayer([name]) for name in shapes}
    if role == model.denoiser_role:
        known |= model.kohya.original_layers(part.config, shapes)
    return shapes, {_flat(name): layer for name, layer in known.items() if shapes.keys() >= set(layer.parts)}


def _split_layer(
    tensors: dict[str, Tensor], layer: OriginalLayer, shapes: Shapes
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each part gets its rows of the up-projection and all of the down-projection, so that nothing changes.

    The last part takes the rows that are left, so that a wrong number of them shows in its shape.
    """
    down, inputs = tensors.pop("lora_A.weight"), shapes[layer.parts[0]][1:]
    if down[0].numel() == math.prod(inputs):  # some tools store a 1 x 1 convolution where others have a linear layer
        down = down.reshape(-1, *inputs)
    kernel = [1] * (down.dim() - 2)
    ends = list(itertools.accumulate(shapes[part][0] for part in layer.parts[:-1]))
    by_part = [{"lora_A.weight": down} for _ in layer.parts]
    for ending, tensor in tensors.items():
        is_up = ending == "lora_B.weight"
        rows = tensor.flatten(int(is_up))
        rows = rows.roll(len(rows) // 2, 0) if layer.swaps_halves else rows
        for own, piece in zip(by_part, rows.tensor_split(ends), strict=True):
            own[ending] = piece.reshape(*piece.shape, *kernel) if is_up or not kernel else piece.view(1, -1, *kernel)
    return zip(layer.parts, by_part, strict=True)
