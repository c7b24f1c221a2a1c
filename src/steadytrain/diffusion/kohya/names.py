"""The names by which kohya's scripts, ComfyUI and A1111 know the layers of an adapter, and the way back from them."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import AdapterFile

KOHYA_ENCODER_PREFIXES = {"lora_te": "text_encoder", "lora_te1": "text_encoder", "lora_te2": "text_encoder_2"}
KOHYA_DENOISER_PREFIXES = ("lora_unet", "lora_transformer", "diffusion_model")
KOHYA_CLIP_LAYER = re.compile(r"text_model_encoder_layers_(\d+)_(self_attn|mlp)_((?:[qkv]|out)_proj|fc[12])")


class KohyaNames(NamedTuple):
    """How ComfyUI and A1111 know a family's adapter."""

    prefixes: dict[str, str]  # by role
    header: dict[str, str]  # A1111 hides adapters of another family than the loaded model
    caveat: str | None = None
    keeps_names: bool = False  # diffusers' own, with the scale multiplied in, as ComfyUI reads no alpha from a header
    renamed: Mapping[str, str] = {}  # by `<role>.<layer>`, the paths that are not diffusers'


class OriginalLayer(NamedTuple):
    """A layer of a model's original code, as diffusers' layers whose outputs it gives one after the other."""

    parts: Sequence[str]
    swaps_halves: bool = False


def in_each_block(count: int, theirs: str, ours: str, layers: Mapping[str, str]) -> dict[str, OriginalLayer]:
    """Repeat a block's table for a list of blocks. The parts of a fused layer are joined by spaces."""
    return {
        f"{theirs}.{number}.{name}": OriginalLayer([f"{ours}.{number}.{part}" for part in parts.split()])
        for number in range(count)
        for name, parts in layers.items()
    }


def joint_attention_layers(image: str, text: str) -> dict[str, str]:
    """Give that table for the attention over two streams, which have these names in the original code."""
    return {
        f"{image}.qkv": "attn.to_q attn.to_k attn.to_v",
        f"{image}.proj": "attn.to_out.0",
        f"{text}.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
        f"{text}.proj": "attn.to_add_out",
    }


def two_kinds_of_block(
    config: Mapping[str, Any], double: Mapping[str, str], single: Mapping[str, str]
) -> dict[str, OriginalLayer]:
    """Repeat two tables over a transformer whose blocks with two streams are followed by blocks with one."""
    first = in_each_block(config["num_layers"], "double_blocks", "transformer_blocks", double)
    return first | in_each_block(config["num_single_layers"], "single_blocks", "single_transformer_blocks", single)


def in_diffusers_names(model: Any, adapter: AdapterFile) -> AdapterFile:
    """Translate a file in kohya's format for a family's model. Its names alone do not show where the dots were."""
    if not adapter.has_kohya_names:
        return adapter
    role, modules = model.denoiser_role, model.pipeline.on_meta(model.denoiser_role).named_modules()
    shapes = {name: item.weight.shape for name, item in modules if isinstance(item, torch.nn.Linear | torch.nn.Conv2d)}
    known = {name: OriginalLayer([name]) for name in shapes} | model.original_layers(shapes)
    known = {name.replace(".", "_"): layer for name, layer in known.items() if shapes.keys() >= set(layer.parts)}

    tensors, alphas, unknown = dict[str, torch.Tensor](), dict[str, float](), []
    for name, alpha in adapter.alphas.items():
        prefix, _, path = name.partition(".")
        path, encoder = path.replace(".", "_"), KOHYA_ENCODER_PREFIXES.get(prefix)
        if prefix in KOHYA_DENOISER_PREFIXES and path in known:
            found = {f"{role}.{part}": own for part, own in _split_layer(adapter, name, known[path], shapes)}
        elif encoder in model.clip_roles and (match := KOHYA_CLIP_LAYER.fullmatch(path)):
            found = {f"{encoder}.text_model.encoder.layers.{'.'.join(match.groups())}": adapter.tensors_of(name)}
        else:
            unknown.append(f"{prefix}_{path}")
            continue
        for layer, own in found.items():
            if layer in alphas:
                raise InputError(f"{adapter.path} adapts {layer} twice, under different names")
            tensors |= {f"{layer}.{ending}": tensor for ending, tensor in own.items()}
            alphas[layer] = alpha
    if unknown:
        raise InputError(
            f"{adapter.path} adapts {first_few(unknown, 2)}, which this {model.title} model has not or cannot adapt. "
            "It may be for another base model"
        )
    return dataclasses.replace(adapter, tensors=tensors, alphas=alphas)


def _split_layer(
    adapter: AdapterFile, name: str, layer: OriginalLayer, shapes: Mapping[str, torch.Size]
) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Each part gets its rows of the up-projection and all of the down-projection, so that nothing changes."""
    by_output = adapter.tensors_of(name)
    down, outputs = by_output.pop("lora_A.weight"), [shapes[part][0] for part in layer.parts]
    inputs = shapes[layer.parts[0]][1:]  # some tools store a 1 x 1 convolution where others have a linear layer
    theirs, ours = [len(by_output["lora_B.weight"]), down[0].numel()], [sum(outputs), math.prod(inputs)]
    if theirs != ours:
        raise InputError(
            f"{adapter.path} was trained on another base model: {name.replace('.', '_')} has shape {theirs} there "
            f"and {ours} here"
        )
    by_output["lora_B.weight"] = by_output["lora_B.weight"].reshape(-1, len(down), *[1] * (len(inputs) - 1))
    if (magnitude := by_output.get("lora_magnitude_vector")) is not None:
        by_output["lora_magnitude_vector"] = magnitude.flatten()
    if layer.swaps_halves:
        by_output = {ending: tensor.roll(len(tensor) // 2, 0) for ending, tensor in by_output.items()}
    for place, part in enumerate(layer.parts):
        own = {ending: tensor.split(outputs)[place] for ending, tensor in by_output.items()}
        if magnitude is not None and len(inputs) > 1:
            own["lora_magnitude_vector"] = own["lora_magnitude_vector"].view(1, -1, 1, 1)
        yield part, own | {"lora_A.weight": down.reshape(-1, *inputs)}
