"""Fine-tune Parler-TTS, whole or with a LoRA adapter.

    python run_parler_tts_training.py --model_name_or_path parler-tts/parler-tts-mini-v1 \\
        --train_dataset_name my-clips --output_dir my-voice

`my-clips` is a folder of sound files, with a metadata.csv or with a .txt transcript beside each. The flags are those of
parler-tts's trainer, and one JSON file may stand in for them all. `steadytrain prepare-speech` makes such a folder from
long recordings, and `steadytrain speak` says a text with the result or any checkpoint.
"""

from dataclasses import dataclass, field

import torch

from steadytrain.api import Run, run_script
from steadytrain.api.speech import (
    ParlerOptions,
    ParlerTTS,
    ParlerWeights,
    SpeechBatch,
    SpeechEvaluator,
    attach_parler_adapter,
    create_parler_adapters,
    create_speech_inputs,
    open_speech_data,
    read_base_tensors,
    speech_model_card,
    write_dry_run_clips,
)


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
    dataloader_num_workers: int = 0  # the codes are ready to use, so there is nothing to read ahead


def main(options: Options) -> None:
    """Train the decoder, and unless it is frozen the text encoder, to predict a codec's codes from text."""
    with Run(options) as run:
        # The codec runs here, once for each clip, and training reads only its codes.
        adapters = create_parler_adapters(run, options)
        assets, splits = open_speech_data(run, options)
        if options.preprocessing_only:
            return
        run.plan(splits["train" if options.do_train else "eval"])
        if options.dry_run:
            write_dry_run_clips(run, assets)
            return

        # A frozen text encoder leaves the model, and is consulted by `inputs_of` instead.
        model = ParlerTTS.from_tensors(assets, read_base_tensors(options))
        inputs_of = create_speech_inputs(run, options, model, splits)
        if adapters:
            attach_parler_adapter(model, adapters, run.runtime)
        if options.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        model.to(run.device)

        # The file is mapped anew, so that the pages which were read for the model need not stay in memory.
        weights = ParlerWeights(model, read_base_tensors(options), adapters)
        run.prepare(weights)  # and an optimizer of your own, if the flags' will not do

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
        run.publish(lambda: speech_model_card(options, splits.get("train")))


if __name__ == "__main__":
    run_script(main, Options, __doc__)
