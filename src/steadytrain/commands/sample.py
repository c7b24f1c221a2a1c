"""`steadytrain sample`: one picture as the stock pipeline would draw it, or a labelled grid of them."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from steadytrain.commands.adding import add_command
from steadytrain.commands.recorded_model import RecordedModelOptions
from steadytrain.core.options.fields import option
from steadytrain.core.options.quantization import QUANTIZED_KINDS
from steadytrain.diffusion.prompt_files import with_files_read

SAMPLE_HELP = """Draw with an adapter or a trained model. Settings that are not given are those of the run.
Several weights, strengths, seeds or prompts give a labelled grid. The run may still be training."""


@dataclass(kw_only=True)
class SampleOptions(RecordedModelOptions):
    """What to draw."""

    weights: list[Path] = option(MISSING, "Output folders, checkpoints, best/ folders or adapters.", positional=True)
    prompt: list[str] = option(MISSING, "What to draw. Repeat the flag for several.", repeatable=True)
    output: Path = option(MISSING, "The .png file to write. It replaces only an earlier picture of this command.")
    checkpoints: bool = option(False, "Draw every step of which an output folder has weights.")
    strength: list[float] | None = option(None, "1 is as trained, and 0 the base model.", at_least=-100, at_most=100)
    seed: list[int] | None = option(None, "One seed for each picture; else 0.", at_least=0, at_most=2**64 - 1)
    steps: int | None = option(None, "Denoising steps.", aliases=("num_inference_steps",), at_least=1, at_most=10_000)
    negative_prompt: str | None = option(None, "What guidance steers away from. '' drops the run's.")
    guidance_scale: float | None = option(None, "The strength of guidance.", at_least=0, at_most=1000)
    width: int | None = option(None, "In pixels. One side alone gives a square.", at_least=1, at_most=16384)
    height: int | None = option(None, "In pixels.", at_least=1, at_most=16384)
    image: Path | None = option(None, "The image for an editing model to edit, or the hint for a ControlNet.")

    clip_skip: int | None = option(None, "SD's layer of CLIP, from the end; 1 is the last.", group="Reading the prompt")
    max_token_length: int | None = option(None, "Tokens that SD and SDXL read: 75, 150 or 225.")
    max_sequence_length: int | None = option(None, "Tokens that the other families read.")

    device: str | None = option(None, "Such as cpu or cuda:1. Else the GPU, if there is one.", group="Computing")
    mixed_precision: str | None = option(None, "Else the run's, and no on a CPU.", choices=("no", "fp16", "bf16"))
    quantize_base: str | None = option(None, "Hold the base model in few bits.", choices=QUANTIZED_KINDS)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.prompt = with_files_read(self.prompt, "--prompt", None)

    def model_options(self) -> dict[str, Any]:
        lengths = ("clip_skip", "max_token_length", "max_sequence_length")
        return super().model_options() | {name: getattr(self, name) for name in lengths if self.changed(name)}


def add_sample(commands: Any) -> None:
    summary = "draw a picture with a run's weights, or a grid across checkpoints or strengths"
    add_command(commands, "sample", SampleOptions, _sample, summary, SAMPLE_HELP)


def _sample(options: SampleOptions) -> None:
    from steadytrain.commands.sampling import write_samples

    write_samples(options)
