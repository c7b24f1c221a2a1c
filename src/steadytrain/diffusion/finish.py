"""The end of an image run: save the result, then everything that might fail."""

from pathlib import Path

from steadytrain.core.checkpoints.names import BEST_FOLDER
from steadytrain.core.console import say
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.format import read_adapter
from steadytrain.diffusion.card import CardText, image_model_card
from steadytrain.diffusion.families.family import imported_families
from steadytrain.diffusion.kohya.export import export_adapter, kohya_file_name
from steadytrain.diffusion.options import ImageAdapterOptions, ImageOptions
from steadytrain.diffusion.validation import Validator


def finish_image_run(
    run: Run, options: ImageOptions, validator: Validator, trigger: str | None = None, card: CardText | None = None
) -> None:
    """Save, export, validate a last time and upload. `trigger` is the prompt that calls up what was learned."""
    run.save_result()
    samples = validator.finish() if options.load_best_model_at_end else None  # which decides what the result is
    folder, exports = Path(options.output_dir), list[str]()

    def export(source: Path, name: str, precision: str | None) -> None:
        exports.append(name)
        run.ranks.on_main(
            lambda: export_adapter(read_adapter(source), folder / name, imported_families(), None, precision)
        )
        say(f"In kohya's format: {folder / name}")

    if isinstance(options, ImageAdapterOptions) and options.export_kohya:
        export(folder, kohya_file_name(folder), options.export_precision)
    if isinstance(options, ImageAdapterOptions) and options.kohya_copy:
        export(folder, options.kohya_copy, options.export_precision)
    if samples is None:
        samples = validator.finish()  # whose evaluation may yet be the best
    has_best = options.keep_best and run.ranks.on_main((folder / BEST_FOLDER).is_dir)
    if isinstance(options, ImageAdapterOptions) and options.export_kohya and has_best:
        export(folder / BEST_FOLDER, kohya_file_name(folder, BEST_FOLDER), options.export_precision)
    files = exports + [path for _, path in samples]
    run.publish(lambda: image_model_card(options, run.runtime.base, samples, trigger, card), files)
