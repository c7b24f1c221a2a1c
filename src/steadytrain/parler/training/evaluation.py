"""Evaluation during training: the held-out loss, and speech that is generated, saved and scored."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import soundfile
import torch

from steadytrain.core.console import warn, with_progress
from steadytrain.core.loop.losses import LossFunction
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.base_lora import without_base_lora
from steadytrain.core.randomness import Draw, derive_seed
from steadytrain.core.stages import stage
from steadytrain.core.tracking.eval_parts import comparable_batch_size
from steadytrain.parler.data.audio import Recording
from steadytrain.parler.data.dataset import SpeechSamples
from steadytrain.parler.modeling.model import ParlerTTS
from steadytrain.parler.options.trainer import ParlerOptions
from steadytrain.parler.training.inputs import SpeechInputs
from steadytrain.parler.training.metrics import SpeechMetrics, SpokenSample, summarize_speech_scores

MOST_CLIPS_TO_TRACKERS = 100


class SpeechEvaluator:
    def __init__(
        self, run: Run, options: ParlerOptions, model: ParlerTTS, inputs_of: SpeechInputs, samples: SpeechSamples
    ) -> None:
        self.run, self.options, self.model, self.inputs_of, self.samples = run, options, model, inputs_of, samples
        self._first_step = run.step
        files = options.model_files
        self.metrics = SpeechMetrics(
            asr=files.sibling(options.asr_model_name_or_path),
            clap=files.sibling(options.clap_model_name_or_path) if options.compute_clap_similarity_metric else None,
            measure_noise=options.compute_noise_level_metric,
        )

    def evaluate_if_due(self, loss_of: LossFunction) -> None:
        """After the last evaluation, `--load_best_model_at_end` replaces the result, which must be saved by then."""
        run, options = self.run, self.options
        # A result that was replaced has been evaluated, and its weights are not those of the present step.
        if run.out_of_time or run.checkpoints.step_of_result is not None:
            return
        if run.step == 0 or run.finished:
            loss_is_due = speech_is_due = run.finished or options.eval_on_start
        else:
            loss_is_due = run.due(options.eval_steps) if options.eval_steps else run.ended_epoch is not None
            speech_is_due = run.due(options.eval_generation_steps) if options.eval_generation_steps else loss_is_due
            # If that speech was what the last run's time did not suffice for, no run would get past it.
            speech_is_due &= run.step > self._first_step
        speech_is_due &= options.predict_with_generate
        if loss_is_due or speech_is_due:
            size = comparable_batch_size(options.per_device_eval_batch_size, len(self.samples))
            with run.skippable():
                losses = run.evaluate(loss_of, self.samples, size)
                run.log(losses | (self.speech_metrics() if speech_is_due else {}))
        best = run.use_best_step()
        if best is not None and speech_is_due and not run.ranks.on_main(self._folder_of(best).exists):
            run.load_best_weights()
            self.speech_metrics(best)

    def _folder_of(self, step: int) -> Path:
        return Path(self.options.output_dir, "samples", f"step-{step:06}")

    @stage("generating speech")
    def speech_metrics(self, of_step: int | None = None) -> dict[str, float]:
        """Each rank speaks and scores its share of the held-out texts."""
        run, size = self.run, self.options.per_device_eval_batch_size
        batches = [range(start, min(start + size, len(self.samples))) for start in range(0, len(self.samples), size)]
        mine = batches[run.ranks.index :: run.ranks.count]
        folder = self._folder_of(run.step if of_step is None else of_step)
        with run.evaluating(), without_base_lora():
            try:
                in_time = run.paced(with_progress(mine, "Speaking"))
                spoken = dict(pair for batch in in_time for pair in self.speak(batch))
            except Exception as error:
                warn(f"The speech of step {run.step} failed, which does not affect the training: {error!r}")
                spoken = {}
            self.model.codec.release()
            with torch.autocast(run.device.type, enabled=False):
                scores = self.metrics.score(list(spoken.values()), run.device)
        named = [{"file_name": f"{index:04}.wav"} | score for index, score in zip(spoken, scores, strict=True)]
        rows = sorted((row for part in run.ranks.gather(named) for row in part), key=lambda row: row["file_name"])
        if len(rows) < len(self.samples):  # scores of a part could not be compared with those of other steps
            return {}

        try:
            folder.mkdir(parents=True, exist_ok=True)
            for row, sample in zip(named, spoken.values(), strict=True):
                soundfile.write(folder / row["file_name"], sample.recording.samples, sample.recording.rate)
            if run.ranks.is_main:
                lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                (folder / "metadata.jsonl").write_text("".join(lines), encoding="utf-8")
        except (OSError, soundfile.LibsndfileError) as error:
            warn(f"Could not save the generated speech in {folder}: {error}. Training goes on.")
        run.ranks.gather(None)  # every rank's files are there now
        saved = [row for row in rows[:MOST_CLIPS_TO_TRACKERS] if (folder / row["file_name"]).exists()]
        run.trackers.each(lambda tracker: report_speech(tracker, folder, saved, run.step))
        metrics = summarize_speech_scores(rows, self.options.noise_level_to_compute_clean_wer)
        return {f"eval_{name}": value for name, value in metrics.items()}

    def speak(self, indices: range) -> list[tuple[int, SpokenSample]]:
        options, clips = self.options, self.samples.clips
        inputs = self.inputs_of(self.samples.batch([Draw(index, seed=0) for index in indices]))
        del inputs["labels"]
        speech = self.model.generate(
            **inputs,
            do_sample=options.do_sample,
            temperature=options.temperature,
            max_length=options.max_length,
            min_new_tokens=self.samples.codebooks + 1,
            generator=torch.Generator(self.run.device).manual_seed(derive_seed(self.run.seed, "speech", indices[0])),
            return_dict_in_generate=True,
        )
        description_tokenizer, prompt_tokenizer = self.model.assets.tokenizers.both()
        spoken = []
        for index, audio, length in zip(indices, speech.sequences.cpu().numpy(), speech.audios_length, strict=True):
            # Data that parler-tts prepared has only the tokens.
            prompt = clips.text("prompt", index) or prompt_tokenizer.decode(clips.tokens("prompt_input_ids", index))
            voice = clips.text("description", index) or description_tokenizer.decode(clips.tokens("input_ids", index))
            spoken.append((index, SpokenSample(prompt, voice, Recording(audio[:length], self.model.sampling_rate))))
        return spoken


def report_speech(tracker: Any, folder: Path, rows: list[dict[str, Any]], step: int) -> None:
    if tracker.name == "tensorboard":
        for row in rows:
            audio, rate = soundfile.read(folder / row["file_name"])
            tracker.writer.add_audio(f"speech/{row['file_name']}", audio, step, sample_rate=rate)
    elif tracker.name == "wandb":
        wandb = import_module("wandb")
        columns = ["description", "prompt", "transcript", "clap", "si_sdr"]
        table = wandb.Table(columns=columns, data=[[row.get(column) for column in columns] for row in rows])
        clips = [wandb.Audio(str(folder / row["file_name"]), caption=row["prompt"]) for row in rows]
        tracker.log({"eval/predictions": table, "eval/speech": clips}, step=step)
