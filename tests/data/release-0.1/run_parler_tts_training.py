"""Fine-tune Parler-TTS, whole or with a LoRA adapter.

    python run_parler_tts_training.py --model_name_or_path parler-tts/parler-tts-mini-v1 \\
        --train_dataset_name my-clips --output_dir my-voice

`my-clips` is a folder of sound files, with a metadata.csv or with a .txt transcript beside each. The flags are those of
parler-tts's trainer, and one JSON file may stand in for them all. Each checkpoint, like the result, is a whole model.
"""

import os
from dataclasses import dataclass, field

import torch

from steadytrain.core.adapters import Adapters, split_commas
from steadytrain.core.console import say
from steadytrain.core.entry import run_script
from steadytrain.core.hub import model_card, verbatim
from steadytrain.core.optimizers import create_adamw
from steadytrain.core.quantizing import quantize_blocks
from steadytrain.core.run import Run
from steadytrain.parler.checkpoint import ParlerAssets
from steadytrain.parler.corpus import SpeechSplit
from steadytrain.parler.evaluation import SpeechEvaluator
from steadytrain.parler.inputs import SpeechInputs
from steadytrain.parler.model import ParlerTTS
from steadytrain.parler.options import ParlerOptions
from steadytrain.parler.samples import SpeechBatch, SpeechSamples
from steadytrain.parler.settings import apply_run_flags, apply_warmup_ratio, read_assets
from steadytrain.parler.weights import PARLER_LORA_LAYERS, PARLER_ROLE, ParlerWeights

USAGE_ON_THE_CARD = """\
import soundfile
from steadytrain.parler import ParlerTTS

model = ParlerTTS.from_pretrained("this repository")
audio = model.speak("Hello there.", description="A person speaks clearly.")
soundfile.write("hello.wav", audio, model.sampling_rate)"""


@dataclass(kw_only=True)
class Options(ParlerOptions):
    """This trainer."""

    output_dir: str = field()  # required
    train_batch_size: int = 8
    num_train_epochs: float = 3.0
    seed: int | None = 42
    learning_rate: float = 5e-5
    lr_scheduler: str = "linear"
    lr_warmup_steps: int = 0
    adam_weight_decay: float = 0.0
    logging_steps: int = 500
    tracker_project_name: str = "parler-speech"
    rank: int = 16


def main(options: Options) -> None:
    """Train the decoder, and unless it is frozen the text encoder, to predict a codec's codes from text."""
    if options.use_cpu:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    with Run(options) as run:
        apply_run_flags(run, options)
        adapters = Adapters(options, run.seed, run.resumed) if options.use_lora else None
        if adapters:
            adapters.require_roles([PARLER_ROLE])

        # Data. The codec runs here, once for each clip, and training reads only its codes.
        assets, splits = load_speech(options, run)
        if options.preprocessing_only:
            for name, samples in splits.items():
                say(f"The {name} data is ready in {samples.clips.paths[0]}: {samples.description}.")
            return
        run.plan(splits["train" if options.do_train else "eval"])
        apply_warmup_ratio(options, run.progress.total_steps)

        # The model. A frozen text encoder leaves it, and is consulted by `inputs_of` instead.
        model = ParlerTTS.from_tensors(assets, options.model_files.tensors())
        inputs_of = SpeechInputs(model, splits.values(), options.freeze_text_encoder, run.device)
        if inputs_of.descriptions:
            run.frozen["text_encoder"] = inputs_of.descriptions.encoder
        if adapters:
            add_adapter(model, adapters, options, run)
        if options.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        model.to(run.device)

        # The file is mapped anew, so that the pages which were read for the model need not stay in memory.
        weights = ParlerWeights(model, options.model_files.tensors(), adapters)
        run.prepare(weights, create_adamw(weights.parameters().values(), options))

        def loss_of(batch: SpeechBatch) -> dict[str, torch.Tensor]:
            """The mean over the batch's targets. `Run` weighs each batch by its share of the step's targets."""
            output = model(**inputs_of(batch), loss_only=True)
            by_codebook = {f"codebook_{index}_loss": loss for index, loss in enumerate(output.per_codebook_losses)}
            return {"loss": output.loss} | by_codebook

        evaluator = SpeechEvaluator(run, options, model, inputs_of, splits["eval"]) if options.do_eval else None
        if evaluator and not run.finished:
            evaluator.evaluate_if_due(loss_of)

        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()
            if evaluator and not run.finished:
                evaluator.evaluate_if_due(loss_of)

        if options.do_train:
            run.save_result(with_checkpoint=True)  # so that a finished run can be extended
        if evaluator and run.finished:
            evaluator.evaluate_if_due(loss_of)
        run.publish(lambda: speech_model_card(options))


def load_speech(options: Options, run: Run) -> tuple[ParlerAssets, dict[str, SpeechSamples]]:
    """Open all the data before any of it is encoded, so that a wrong name or column costs no waiting."""
    wanted = {
        "train": options.do_train or (options.preprocessing_only and options.train_dataset_name),
        "eval": options.do_eval,
    }
    splits = {name: SpeechSplit(name, options, run) for name in wanted if wanted[name]}
    with run.ranks.together():
        assets = read_assets(options)
    return assets, {name: SpeechSamples(split.prepare(assets), assets, options) for name, split in splits.items()}


def add_adapter(model: ParlerTTS, adapters: Adapters, options: Options, run: Run) -> None:
    """Freeze the model, shrink the decoder's layers to the run's precision or below, and adapt them."""
    for module in model.decoder.stack.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.to(run.dtype)
    if options.quantize_base:
        quantize_blocks(model, options.quantize_base, run.device)
    adapters.attach(PARLER_ROLE, model, PARLER_LORA_LAYERS, split_commas(options.lora_layers))


def speech_model_card(options: Options) -> str:
    metadata = {"pipeline_tag": "text-to-speech", "tags": ["parler-tts", "steadytrain"]}
    usage = f"It loads in parler-tts, and in steadytrain:\n\n{verbatim(USAGE_ON_THE_CARD, 'python')}"
    return model_card("A fine-tuned Parler-TTS model", options.model_name_or_path, [usage], metadata)


if __name__ == "__main__":
    run_script(main, Options, __doc__)
