"""The work of `steadytrain sample`."""

import contextlib
import inspect
import io
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import xxhash
from diffusers.training_utils import free_memory
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from steadytrain.commands.sample import SampleOptions
from steadytrain.commands.saved import (
    SavedWeights,
    advice_on_memory,
    find_base_model,
    open_every_step,
    open_weights,
    unless_pruned,
)
from steadytrain.core.console import say, with_progress
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.files import write_atomically
from steadytrain.core.gpu import best_half_precision
from steadytrain.core.lora.applying import adapter_applied
from steadytrain.core.models.fp8 import require_fp8_storage
from steadytrain.diffusion.data.crops import choose_view
from steadytrain.diffusion.data.decode import read_given_image
from steadytrain.diffusion.encoders.text import encode_captions_ahead
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.generation import SampleSettings, stock_arguments
from steadytrain.diffusion.grids import comparison_grid
from steadytrain.diffusion.kohya.importing import fitted_adapter
from steadytrain.diffusion.options import ImageOptions
from steadytrain.diffusion.pretrained.pipeline import import_pipeline_class
from steadytrain.diffusion.pretrained.placement import load_frozen

MEMORY_ADVICE = "Try --mixed_precision {half}, --quantize_base nf4, a smaller size or another --device."
SAMPLE_MARK = "steadytrain.sample"
Pictures = dict[tuple[int, ...], Image.Image]  # by the place of the prompt, seed, weights and strength


def write_samples(options: SampleOptions) -> None:
    """All that can be checked is checked before a model loads. The first weights' run gives the default settings."""
    output = _checked_output(options.output)
    sources = _open_sources(options)
    runtime, settings = _runtime(options, sources[0]), _settings(options, sources[0])
    groups: list[tuple[Family, dict[int, SavedWeights]]] = []
    for place, saved in enumerate(sources):
        family, base = find_base_model(saved, options.model_options())
        if not groups or (base, saved.kind) != (groups[-1][0].options, sources[place - 1].kind):
            model = family(replace(runtime, loaded={}), base)
            if tokenizer := saved.options.get("tokenizer_name"):
                model.pipeline.take_from("tokenizer", str(tokenizer), f"The --tokenizer_name of {saved.label}")
            model.sample_arguments = stock_arguments(model, settings, "--")
            groups.append((model, {}))
        _require_fitting_image(options, saved, family)
        groups[-1][1][place] = replace(saved, adapter=saved.adapter and fitted_adapter(model, saved.adapter))
    del model  # or it would stay in memory beside the others
    hint = _open_image(options, sources, settings)
    steps = (
        options.steps
        or sources[0].recorded("validation_inference_steps", SampleOptions, "steps")
        or _usual_steps(groups[0][0])
    )
    shown = {name: value for name, value in settings._asdict().items() if value is not None}
    say(f"Drawing in {steps} steps" + "".join(f", {name} {value!r}" for name, value in shown.items()) + ".")

    pictures: Pictures = {}
    with advice_on_memory(MEMORY_ADVICE.format(half=best_half_precision())):
        count = len(sources) * len(options.strength or [1]) * len(options.prompt) * len(options.seed or [0])
        pictures.update(with_progress(_draw_groups(groups, options, steps, hint), "Pictures", count))
    if not pictures:
        raise InputError("Nothing was drawn. Run the command again.")
    axes = [
        options.prompt,
        [f"seed {seed}" for seed in options.seed or [0]],
        [saved.label for saved in sources],
        [f"strength {strength:g}" for strength in options.strength or [1]],
    ]
    try:
        _save_marked(pictures[0, 0, 0, 0] if count == 1 else _grid(pictures, axes), output)
    except OSError as error:
        raise InputError(f"--output: {output} cannot be written: {error.strerror}.") from error
    say(f"Wrote {output}, from {sources[0].label}" if len(sources) == 1 else f"Wrote {output}")


def _checked_output(output: Path) -> Path:
    output = output.expanduser()
    if output.suffix.lower() != ".png" or output.is_dir():
        raise InputError(f"--output must name a .png file, not {output}.")
    if output.exists() and not _is_our_sample(output):
        raise InputError(f"--output: {output} exists, and is no picture of this command. Move it, or name another.")
    home = next(folder for folder in output.absolute().parents if folder.exists())
    if not (home.is_dir() and os.access(home, os.W_OK)):
        raise InputError(f"--output: {output} cannot be written, as {home} is no folder that you may write to.")
    return output


def _save_marked(picture: Image.Image, output: Path) -> None:
    """The mark is a digest of the pixels, as an editor may keep it in a picture that the user has worked on."""
    (notes := PngInfo()).add_text(SAMPLE_MARK, xxhash.xxh3_64_hexdigest(picture.tobytes()))
    picture.save(encoded := io.BytesIO(), "PNG", pnginfo=notes)
    _checked_output(output).parent.mkdir(parents=True, exist_ok=True)  # again, as drawing takes a while
    write_atomically(output, encoded.getvalue())


def _is_our_sample(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as picture:
        return picture.info.get(SAMPLE_MARK) == xxhash.xxh3_64_hexdigest(picture.tobytes())
    return False


def _open_sources(options: SampleOptions) -> list[SavedWeights]:
    if not options.checkpoints:
        sources = [open_weights(path) for path in options.weights]
    else:
        steps = [(path, saved) for path in options.weights for saved in open_every_step(path)]
        has_one_run = len(options.weights) == 1
        sources = [saved if has_one_run else replace(saved, label=f"{path}, {saved.label}") for path, saved in steps]
    for saved in sources:
        if options.strength and saved.kind in ("denoiser", "pipeline"):
            raise InputError(f"--strength: {saved.path} is a whole model, which has no strength. Drop the flag.")
        if options.quantize_base and saved.kind == "denoiser":
            raise InputError(f"--quantize_base: {saved.path} is a whole model. Export it as a pipeline first.")
        if options.quantize_base in ("int8", "fp8") and saved.adapter and saved.adapter.uses_dora:
            raise InputError(f"{saved.path} uses DoRA, which does not work on {options.quantize_base}. Use nf4.")
    if options.quantize_base not in (None, "fp8"):
        import_extra("bitsandbytes", "--quantize_base")
    return sources


def _runtime(options: SampleOptions, first: SavedWeights) -> Runtime:
    try:
        device = Runtime.local(device=options.device).device
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {options.device} cannot be used: {str(error).splitlines()[0]}") from error
    if options.quantize_base == "fp8":
        require_fp8_storage(device)
    usual = "no" if device.type == "cpu" else first.recorded("mixed_precision", SampleOptions) or "no"
    return Runtime.local(options.mixed_precision or usual, device)


def _settings(options: SampleOptions, first: SavedWeights) -> SampleSettings:
    run = SampleSettings(
        *(first.recorded(f"validation_{name}", SampleOptions, name) for name in SampleSettings._fields)
    )
    size = (options.width, options.height) if options.width or options.height else (run.width, run.height)
    negative = run.negative_prompt if options.negative_prompt is None else options.negative_prompt or None
    guidance = run.guidance_scale if options.guidance_scale is None else options.guidance_scale
    return SampleSettings(negative, guidance, *size)


def _usual_steps(model: Family) -> int:
    if model.distillation:
        return model.distillation.steps
    call = import_pipeline_class(model.pipeline_class).__call__
    return int(inspect.signature(call).parameters["num_inference_steps"].default)


def _require_fitting_image(options: SampleOptions, saved: SavedWeights, family: type[Family]) -> None:
    if options.image and saved.kind != "controlnet" and getattr(family, "source_mark", None) is None:
        raise InputError(f"--image is for a ControlNet or an editing model. {family.title}'s other weights take none.")
    if not options.image and saved.kind == "controlnet":
        raise InputError("--image gives a ControlNet its hint. A ControlNet needs it.")
    if not options.image and (saved.options.get("cond_image_column") or saved.options.get("cond_data_dir")):
        raise InputError(f"{saved.label} was trained to edit an image. Give one with --image.")


def _open_image(
    options: SampleOptions, sources: Sequence[SavedWeights], settings: SampleSettings
) -> Image.Image | None:
    """A hint is cropped in the middle to the size asked for, or else to the square that the run trained at."""
    if not options.image:
        return None
    if len({saved.kind == "controlnet" for saved in sources}) > 1:
        raise InputError("--image cannot be both a ControlNet's hint and an image to edit. Draw them apart.")
    if sources[0].kind != "controlnet":
        background = sources[0].recorded("background_color", ImageOptions) or "white"
        return read_given_image(options.image, "--image", background)
    image = read_given_image(options.image, "--image", None)
    size = settings.size or ((sources[0].recorded("resolution", ImageOptions) or 512) // 8 * 8,) * 2
    interpolation = sources[0].recorded("image_interpolation_mode", ImageOptions) or "bilinear"
    return choose_view(image.size, size, None, False).render(image, interpolation)


def _draw_groups(
    groups: list[tuple[Family, dict[int, SavedWeights]]],
    options: SampleOptions,
    steps: int,
    hint: Image.Image | None,
) -> Iterator[tuple[tuple[int, ...], Image.Image]]:
    """Weights that share a base model share one copy of it, which leaves memory before the next comes."""
    while groups:
        model, sources = groups.pop(0)
        adapted = {role for saved in sources.values() if saved.adapter for role in saved.adapter.roles}
        texts = [*options.prompt, model.sample_arguments.get("negative_prompt", ""), ""]
        encode_captions_ahead([encoder for role, encoder in model.encoders.items() if role not in adapted], texts)
        model.load_denoiser(quantize=options.quantize_base)
        for (source, saved), (level, strength) in itertools.product(
            sources.items(), enumerate(options.strength or [1])
        ):
            with contextlib.ExitStack() as applied:
                arguments = None
                with unless_pruned(saved.path):
                    arguments = _apply(saved, model, strength, hint, applied)
                for (row, prompt), (number, seed) in itertools.product(
                    enumerate(options.prompt), enumerate(options.seed or [0])
                ):
                    if arguments is not None:
                        yield (row, number, source, level), model.generate(prompt, [seed], steps, **arguments)[0]
        del model
        free_memory()


def _apply(
    saved: SavedWeights, model: Any, strength: float, hint: Image.Image | None, applied: contextlib.ExitStack
) -> dict[str, Any]:
    """Give the model these weights, and return what else `generate` needs for them."""
    if saved.adapter:
        for role in saved.adapter.roles:
            part = model.denoiser if role == model.denoiser_role else model.encoders[role].for_training()
            applied.enter_context(adapter_applied(saved.adapter, role, part, strength))
    elif saved.kind == "denoiser":
        saved.copy_into(model.denoiser)
    elif saved.kind == "controlnet":
        if not hasattr(model, "controlnet_pipeline_class"):
            raise InputError(f"{saved.path} is a ControlNet, and is not for {model.title}.")
        model.pipeline.take_from("controlnet", str(saved.path), saved.label, diffusers.ControlNetModel)
        return {
            "pipeline_class": model.controlnet_pipeline_class,
            "components": {"controlnet": load_frozen(model.runtime, model.pipeline, "controlnet")},
            "controlnet_conditioning_scale": float(strength),
            "image": hint,
        }
    interpolation = saved.recorded("image_interpolation_mode", ImageOptions) or "bilinear"
    return {"source": model.fit_source(hint, interpolation)} if hint else {}


def _grid(pictures: Pictures, axes: Sequence[Sequence[str]]) -> Image.Image:
    """The last setting that varies runs across, and the others down. The prompt and the seed are always named."""
    across = max(place for place, labels in enumerate(axes) if len(labels) > 1)
    rows: dict[tuple[int, ...], dict[int, Image.Image]] = {}
    for key, picture in sorted(pictures.items()):
        rows.setdefault((*key[:across], -1, *key[across + 1 :]), {})[key[across]] = picture
    named = [place for place in (2, 3, 1, 0) if place != across and (place < 2 or len(axes[place]) > 1)]
    labelled = [(", ".join(axes[place][key[place]] for place in named), row) for key, row in rows.items()]
    return comparison_grid(axes[across], labelled)
