"""What 0.1's speech script called, and the options now do themselves."""

from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters
from steadytrain.parler.cli.options import ParlerOptions
from steadytrain.parler.data.dataset import SpeechSamples
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.modeling.model import ParlerTTS
from steadytrain.parler.training.setup import attach_parler_adapter, open_speech_data, refuse_to_replace_model


def apply_run_flags(run: Run, options: ParlerOptions) -> None:
    refuse_to_replace_model(run, options)


def apply_warmup_ratio(options: ParlerOptions, total_steps: int) -> None:
    vars(options)["lr_warmup_steps"] = options.warmup_steps(total_steps)


def load_speech(options: ParlerOptions, run: Run) -> tuple[ParlerAssets, dict[str, SpeechSamples]]:
    return open_speech_data(run, options)


def add_adapter(model: ParlerTTS, adapters: Adapters, options: ParlerOptions, run: Run) -> None:
    attach_parler_adapter(model, adapters, run.runtime)
