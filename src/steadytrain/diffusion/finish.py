"""The end of an image run: save the result, then everything that might fail."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.core.checkpoints.names import BEST_FOLDER
from steadytrain.core.console import say
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.format import read_adapter
from steadytrain.core.uploads import model_card, verbatim
from steadytrain.diffusion.data.captions import finished_caption
from steadytrain.diffusion.families.family import imported_families
from steadytrain.diffusion.kohya.export import export_adapter, kohya_file_name
from steadytrain.diffusion.objectives import ZERO_SNR_SCHEDULE
from steadytrain.diffusion.options import DenoisingModelOptions, ImageAdapterOptions, ImageOptions
from steadytrain.diffusion.validation import Validator


class CardText(NamedTuple):
    """What the model card says of a kind of result. `loading` is code that ends with a `pipe`."""

    title: str
    tags: tuple[str, ...]
    loading: str
    more_arguments: str = ""


ADAPTER_CARD = CardText(
    "A LoRA adapter for text-to-image generation",
    ("lora",),
    "from diffusers import DiffusionPipeline\n\n"
    "pipe = DiffusionPipeline.from_pretrained(BASE_MODEL)\npipe.load_lora_weights(THIS_REPOSITORY)",
)
PIPELINE_CARD = CardText(
    "A fine-tuned text-to-image model",
    (),
    "from diffusers import DiffusionPipeline\n\npipe = DiffusionPipeline.from_pretrained(THIS_REPOSITORY)",
)


def finish_image_run(
    run: Run, options: ImageOptions, validator: Validator, trigger: str | None = None, card: CardText | None = None
) -> None:
    """Save, export, validate a last time and upload. `trigger` is the prompt that calls up what was learned."""
    run.save_result()
    samples = validator.finish() if options.load_best_model_at_end else None  # which decides what the result is
    folder = Path(options.output_dir)
    kohya, exports = kohya_file_name(folder), list[str]()

    def export(source: Path, name: str, precision: str | None) -> None:
        exports.append(name)
        run.ranks.on_main(
            lambda: export_adapter(read_adapter(source), folder / name, imported_families(), None, precision)
        )
        say(f"In kohya's format: {folder / name}")

    if isinstance(options, ImageAdapterOptions) and options.export_kohya:
        export(folder, kohya, options.export_precision)
    elif (folder / kohya).exists():
        advice = " --export_kohya would renew it." if isinstance(options, ImageAdapterOptions) else ""
        say(f"{folder / kohya} is from an earlier run.{advice}")
    if isinstance(options, ImageAdapterOptions) and options.kohya_copy:
        export(folder, options.kohya_copy, options.export_precision)
    if samples is None:
        samples = validator.finish()  # whose evaluation may yet be the best
    has_best = options.keep_best and run.ranks.on_main((folder / BEST_FOLDER).is_dir)
    if isinstance(options, ImageAdapterOptions) and options.export_kohya and has_best:
        export(folder / BEST_FOLDER, kohya_file_name(folder, BEST_FOLDER), options.export_precision)
    run.publish(lambda: image_model_card(options, samples, trigger, card), exports + [path for _, path in samples])


def image_model_card(
    options: ImageOptions, samples: Sequence[tuple[str, str]], trigger: str | None, card: CardText | None = None
) -> str:
    card = card or (ADAPTER_CARD if isinstance(options, ImageAdapterOptions) else PIPELINE_CARD)
    trigger = finished_caption(trigger or "", options) or None
    metadata: dict[str, Any] = {
        "library_name": "diffusers",
        "pipeline_tag": "text-to-image",
        "tags": ["text-to-image", "diffusers", "diffusers-training", "steadytrain", *card.tags],
        "widget": [{"text": prompt, "output": {"url": path}} for prompt, path in samples] or None,
        "instance_prompt": trigger,
    }
    if options.dataset_name and not Path(options.dataset_name).expanduser().exists():
        metadata["datasets"] = [options.dataset_name]

    example = trigger or next(iter(options.sample_prompts), "your prompt")
    usage, arguments = [card.loading], card.more_arguments
    if isinstance(options, DenoisingModelOptions):
        arguments += f", clip_skip={options.clip_skip - 1}" if options.clip_skip > 1 else ""
        if options.zero_terminal_snr and card is not PIPELINE_CARD:  # which has its own scheduler
            schedule = {"prediction_type": "v_prediction", **ZERO_SNR_SCHEDULE, "clip_sample": False}
            usage.append("\nfrom diffusers import DDIMScheduler\n")
            usage.append(f"pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config, **{schedule})")
    usage.append(f"image = pipe({example!r}{arguments}).images[0]")
    sections = ["The base model's licence applies.", "## Use", verbatim("\n".join(usage), "python")]

    for number, prompt in enumerate(dict.fromkeys(prompt for prompt, _ in samples)):
        pictures = " ".join(f"![sample]({path})" for text, path in samples if text == prompt)
        sections += [*["## Samples"] * (number == 0), verbatim(prompt), pictures]
    return model_card(card.title, options.pretrained_model_name_or_path, sections, metadata)
