"""The model card of an image run. Its code runs as it stands, and draws with the settings of the training."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.core.cards import is_on_hub, model_card, public_name, verbatim
from steadytrain.core.lora.format import ADAPTER_FILE
from steadytrain.diffusion.data.captions import finished_caption
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.families.flow import FlowFamily
from steadytrain.diffusion.generation import distilled_arguments
from steadytrain.diffusion.objectives import ZERO_SNR_SCHEDULE
from steadytrain.diffusion.options import DenoisingModelOptions, ImageAdapterOptions, ImageOptions
from steadytrain.diffusion.pretrained.pipeline import import_pipeline_class

EXAMPLE_PROMPT = "a lighthouse at dusk"  # for a run that names none: its captions are private
EDITING_TAG = "image-to-image"
OPENING = """\
import diffusers
import torch

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)"""
CLIP_SKIP_REPAIR = """\
if not hasattr(pipe.text_encoder, "text_model"):  # diffusers' clip_skip looks there, and transformers 5 has none
    vars(pipe.text_encoder)["text_model"] = pipe.text_encoder"""


class CardText(NamedTuple):
    """What the model card says of a kind of result.

    `loading` is code that ends with a `pipe`. It may use `diffusers`, `dtype`, `BASE_MODEL` and `THIS_REPOSITORY`.
    """

    title: str
    tags: tuple[str, ...]
    loading: str
    more_arguments: str = ""


def image_model_card(
    options: ImageOptions,
    model: Family | None,
    samples: Sequence[tuple[str, str]],
    trigger: str | None,
    card: CardText | None = None,
) -> str:
    """A script that uses no family gets no code but its own."""
    card = card or _usual_card(options, model)
    trigger = finished_caption(trigger or "", options) or None
    task = EDITING_TAG if EDITING_TAG in card.tags else "text-to-image"
    metadata: dict[str, Any] = {
        "library_name": "diffusers",
        "pipeline_tag": task,
        "tags": list(dict.fromkeys([task, "diffusers", "diffusers-training", "steadytrain", *card.tags])),
        "widget": [{"text": prompt, "output": {"url": path}} for prompt, path in samples] or None,
        "instance_prompt": trigger,
        "datasets": [options.dataset_name] if options.dataset_name and is_on_hub(options.dataset_name) else None,
    }
    sections, base = ["The base model's licence applies."], options.pretrained_model_name_or_path
    if card.loading:
        prompt = trigger or next(iter(options.sample_prompts), EXAMPLE_PROMPT)
        sections += ["## Use", verbatim(_code(options, model, card, prompt), "python")]
    if isinstance(model, FlowFamily) and model.has_guidance_input() and options.validation_guidance_scale is None:
        sections.append("The code has the guidance of the training. The pipeline's default, and any sample's, is 3.5.")
    if "BASE_MODEL" in card.loading and not is_on_hub(base):
        sections.append("The base model is not on the Hub. Run this in the folder that holds it.")
    for number, prompt in enumerate(dict.fromkeys(prompt for prompt, _ in samples)):
        pictures = " ".join(f"![sample]({path})" for text, path in samples if text == prompt)
        sections += [*["## Samples"] * (number == 0), verbatim(prompt), pictures]
    return model_card(card.title, base, sections, metadata)


def base_loading(model: Family, pipeline_class: str, **parts: str) -> str:
    """Give the code that loads the base model as the run did. `parts` has the code for any further components."""
    options, kind = model.options, f"diffusers.{pipeline_class}"
    if vae := model.separate_vae():
        parts["vae"] = f"diffusers.AutoencoderKL.from_pretrained({public_name(vae)!r}, torch_dtype=dtype)"
    config = options.single_file_config and public_name(options.single_file_config)
    if not _is_single_file(model):
        revision = options.revision if is_on_hub(options.pretrained_model_name_or_path) else None
        opening, settings = f"{kind}.from_pretrained(BASE_MODEL", {"revision": revision, "variant": options.variant}
    elif model.single_file and model.single_file.parts:
        opening, settings = f"{kind}.from_single_file(BASE_MODEL", {"config": config}
    else:  # the file has only the denoiser
        role, opening, settings = model.denoiser_role, f"{kind}.from_pretrained({config!r}", {}
        where = _keywords({"config": config, "subfolder": role})
        parts[role] = f"diffusers.{model.denoiser_class}.from_single_file(BASE_MODEL{where}, torch_dtype=dtype)"
    lines, given = [f"{role} = {code}" for role, code in parts.items()], "".join(f", {role}={role}" for role in parts)
    return "\n".join([*lines, f"pipe = {opening}{given}{_keywords(settings)}, torch_dtype=dtype)"])


def adapter_loading(model: Family) -> str:
    adapter = f"pipe.load_lora_weights(THIS_REPOSITORY, weight_name={ADAPTER_FILE!r})"
    return f"{base_loading(model, model.pipeline_class)}\n{adapter}"


def _usual_card(options: ImageOptions, model: Family | None) -> CardText:
    if not isinstance(options, ImageAdapterOptions):
        loading = "pipe = diffusers.DiffusionPipeline.from_pretrained(THIS_REPOSITORY, torch_dtype=dtype)"
        return CardText("A fine-tuned text-to-image model", (), loading)
    return CardText("A LoRA adapter for text-to-image generation", ("lora",), adapter_loading(model) if model else "")


def _code(options: ImageOptions, model: Family | None, card: CardText, prompt: str) -> str:
    places = {"BASE_MODEL": public_name(options.pretrained_model_name_or_path), "THIS_REPOSITORY": options.repository}
    lines = [OPENING, *(f"{name} = {place!r}" for name, place in places.items() if name in card.loading)]
    lines += ["", card.loading]
    changes = _scheduler_changes(model) if model else {}
    if model and "BASE_MODEL" in card.loading and (changes or getattr(model, "has_own_sampler", False)):
        kind = type(model.pipeline.scheduler()).__name__
        lines.append(f"pipe.scheduler = diffusers.{kind}.from_config(pipe.scheduler.config{_keywords(changes)})")
    arguments = {"num_inference_steps": options.validation_inference_steps} | (_call_arguments(model) if model else {})
    arguments = {name: value for name, value in arguments.items() if f" {name}=" not in card.more_arguments}
    if "clip_skip" in arguments:
        lines.append(CLIP_SKIP_REPAIR)
    call = f"image = pipe(prompt={prompt!r}{card.more_arguments}{_keywords(arguments)}).images[0]"
    return "\n".join([*lines, "pipe.to(device)", "", call, 'image.save("image.png")'])


def _scheduler_changes(model: Family) -> dict[str, Any]:
    config = model.pipeline.scheduler().config
    if _is_single_file(model) and model.scheduling():  # we read marks in the file that diffusers passes over
        return {name: config[name] for name in ZERO_SNR_SCHEDULE if name in config} | model.scheduling()
    return {name: value for name, value in model.scheduling().items() if config.get(name) != value}


def _call_arguments(model: Family) -> dict[str, Any]:
    """Give what the stock pipeline must be told of the training. The validation flags win."""
    options, taken = model.options, inspect.signature(import_pipeline_class(model.pipeline_class).__call__).parameters
    shared = (name for name in ("max_sequence_length", "text_encoder_out_layers") if name in taken)
    arguments = {name: getattr(options, name) for name in shared}
    if isinstance(options, DenoisingModelOptions) and options.clip_skip > 1:
        arguments["clip_skip"] = options.clip_skip - 1  # diffusers counts from 0
    if isinstance(model, FlowFamily):
        arguments |= model.sample_size()
        if model.has_guidance_input():
            arguments["guidance_scale"] = options.guidance_scale
    if model.sample_arguments.get("true_cfg_scale", "true_cfg_scale" in taken and taken["true_cfg_scale"].default) > 1:
        arguments["negative_prompt"] = ""  # without one, that guidance is off
    arguments |= distilled_arguments(model) | model.sample_arguments
    if "max_area" in taken:  # or the pipeline would scale both its source and its result to a megapixel
        arguments |= {"max_area": arguments["height"] * arguments["width"], "_auto_resize": False}
    return arguments


def _is_single_file(model: Family) -> bool:
    return Path(model.options.pretrained_model_name_or_path).expanduser().is_file()


def _keywords(values: dict[str, Any]) -> str:
    return "".join(f", {name}={value!r}" for name, value in values.items() if value is not None)
