"""`steadytrain export`: an adapter in kohya's format, or a whole pipeline around trained weights."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from steadytrain.commands.adding import add_command
from steadytrain.commands.recorded_model import RecordedModelOptions
from steadytrain.core.options.fields import option

EXPORT_HELP = """Write an adapter in kohya's format, or with --merge into a copy of its base model.
The checkpoint of a whole denoiser becomes a pipeline."""


@dataclass(kw_only=True)
class ExportOptions(RecordedModelOptions):
    """What to export."""

    weights: Path = option(MISSING, "An adapter, an output folder, a checkpoint or a best/ folder.", positional=True)
    destination: Path | None = option(
        None, "A new folder for a pipeline, or an adapter's file; else kohya/<name>.safetensors.", positional=True
    )
    precision: str | None = option(
        None, "Else the adapter's, and fp32 for a pipeline.", choices=("fp32", "fp16", "bf16")
    )
    trigger: str | None = option(None, "The words that call the adapter up, for its header. Else the run's.")
    family: str | None = option(None, "The base model's family, such as sdxl or flux, if the adapter does not show it.")
    merge: bool = option(False, "Write the base model with the adapter added to its weights.")
    strength: float | None = option(None, "At which to merge. Else 1, as trained.", at_least=-100, at_most=100)


def add_export(commands: Any) -> None:
    summary = "write an adapter for ComfyUI and A1111, or a whole pipeline"
    add_command(commands, "export", ExportOptions, _export, summary, EXPORT_HELP)


def _export(options: ExportOptions) -> None:
    from steadytrain.commands.exporting import write_export

    write_export(options)
