"""The end of an image run: save the result, then everything that might fail."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.core.console import say
from steadytrain.core.loop.run import Run
from steadytrain.core.tracking.hub import model_card, verbatim
from steadytrain.diffusion.export.kohya import export_adapter, kohya_file_name
from steadytrain.diffusion.families.family import imported_families
from steadytrain.diffusion.generation.validation import Validator
from steadytrain.diffusion.options import ImageAdapterOptions, ImageOptions


def finish_image_run(run: Run, options: ImageOptions, validator: Validator, trigger: str | None = None) -> None:
    """Save, export, validate a last time and upload. `trigger` is the prompt that calls up what was learned."""
    run.save_result()
    folder = Path(options.output_dir)
    kohya, exports = kohya_file_name(folder), []
    if isinstance(options, ImageAdapterOptions) and options.export_kohya:
        exports.append(kohya)
        run.ranks.on_main(lambda: export_adapter(folder, folder / kohya, imported_families()))
        say(f"In kohya's format: {folder / kohya}")
    elif (folder / kohya).exists():
        advice = " --export_kohya would renew it." if isinstance(options, ImageAdapterOptions) else ""
        say(f"{folder / kohya} is from an earlier run.{advice}")
    samples = validator.finish()
    run.publish(lambda: image_model_card(options, samples, trigger), exports + [path for _, path in samples])


def image_model_card(options: ImageOptions, samples: Sequence[tuple[str, str]], trigger: str | None) -> str:
    is_adapter = isinstance(options, ImageAdapterOptions)
    metadata: dict[str, Any] = {
        "library_name": "diffusers",
        "pipeline_tag": "text-to-image",
        "tags": ["text-to-image", "diffusers", "diffusers-training", "steadytrain", *["lora"] * is_adapter],
        "widget": [{"text": prompt, "output": {"url": path}} for prompt, path in samples] or None,
        "instance_prompt": trigger,
    }
    if options.dataset_name and not Path(options.dataset_name).expanduser().exists():
        metadata["datasets"] = [options.dataset_name]

    usage = ["from diffusers import DiffusionPipeline", ""]
    if is_adapter:
        usage += ["pipe = DiffusionPipeline.from_pretrained(BASE_MODEL)", "pipe.load_lora_weights(THIS_REPOSITORY)"]
    else:
        usage.append("pipe = DiffusionPipeline.from_pretrained(THIS_REPOSITORY)")
    usage.append(f"image = pipe({trigger or next(iter(options.sample_prompts), 'your prompt')!r}).images[0]")
    sections = ["The base model's licence applies.", "## Use", verbatim("\n".join(usage), "python")]

    for number, prompt in enumerate(dict.fromkeys(prompt for prompt, _ in samples)):
        pictures = " ".join(f"![sample]({path})" for text, path in samples if text == prompt)
        sections += [*["## Samples"] * (number == 0), verbatim(prompt), pictures]
    title = "A LoRA adapter for text-to-image generation" if is_adapter else "A fine-tuned text-to-image model"
    return model_card(title, options.pretrained_model_name_or_path, sections, metadata)
