"""Show whether a run learns: a loss at fixed noise, and sample images. Neither can change or cost a result."""

import contextlib
import io
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from steadytrain.core.console import say, warn
from steadytrain.core.files import write_atomically
from steadytrain.core.loop.losses import LossFunction
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.base_lora import without_base_lora
from steadytrain.core.randomness import derive_seed, seed_globally
from steadytrain.core.tracking.eval_parts import comparable_batch_size
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.grids import labelled_grid
from steadytrain.diffusion.options import ImageOptions

Gallery = list[tuple[str, list[Image.Image]]]


class ImageGenerator(Protocol):
    """A `Family`, or anything else that makes one image a seed."""

    def generate(self, prompt: str, seeds: Sequence[int], steps: int) -> list[Image.Image]: ...


class Validator:
    """Samples come from `model`, which may be a function of a prompt and a seed that returns one image.

    With `inputs`, one image or one for each prompt, that function gets the image too, and a family gets it as `source`.
    The samples are then shown beside it.
    `shown_weights` opens a block in which the models hold the weights to evaluate; by default, their EMA.
    """

    def __init__(
        self,
        run: Run,
        data: ImageData | None,
        loss_of: LossFunction,
        model: ImageGenerator | Callable[..., Image.Image],
        shown_weights: Callable[[], contextlib.AbstractContextManager[Any]] | None = None,
        inputs: Sequence[Image.Image] = (),
    ) -> None:
        self._options = data.training.options if data else cast(ImageOptions, run.options)
        self._run, self._held_out, self._loss_of = run, data and data.evaluation, loss_of
        self._model, self._inputs = model, inputs
        self._shown_weights = shown_weights or (lambda: run.state.weights.ema_weights())
        self._first_step = run.step

    def check(self) -> None:
        """Do what is due at this step. The last step's turn comes in `finish`, once the result is safe."""
        if not (self._run.finished or self._run.out_of_time):
            with self._run.skippable():
                self._do_what_is_due()

    def _do_what_is_due(self) -> None:
        run, options = self._run, self._options
        by_epoch = options.watches_eval_loss and not options.eval_steps and run.ended_epoch is not None
        if run.step == 0 or run.due(options.eval_steps) or by_epoch:
            self._measure_loss()
        if options.validation_steps:
            samples_due = run.due(options.validation_steps)
        else:
            every = options.validation_epochs
            samples_due = bool(every) and run.ended_epoch is not None and run.ended_epoch % every == 0
        if (samples_due and run.step > self._first_step) or (run.step == 0 and options.validation_at_start):
            self._generate_samples("validation", options.sample_prompts)

    def finish(self) -> list[tuple[str, str]]:
        """Evaluate a finished run. Returns each sample's prompt and its path inside the output folder."""
        run, prompts = self._run, self._options.final_prompts
        if not run.finished:
            return []
        if run.checkpoints.step_of_result is None:  # otherwise, the models do not hold the weights of this step
            self._measure_loss()
        if run.use_best_step() is not None and prompts and not run.load_best_weights():
            return []
        return self._generate_samples("test", prompts)

    def _seed(self, number: int) -> int:
        return image_seed(self._run.seed, "sample", number)

    def _inputs_of(self, row: int) -> Sequence[Image.Image]:
        return self._inputs if len(self._inputs) == 1 else self._inputs[row : row + 1]

    def _measure_loss(self) -> None:
        if self._held_out:
            size = comparable_batch_size(self._options.train_batch_size, len(self._held_out))
            with self._shown_weights():
                self._run.log(self._run.evaluate(self._loss_of, self._held_out, size))

    def _generate_samples(self, title: str, prompts: Sequence[str]) -> list[tuple[str, str]]:
        run, options = self._run, self._options
        if not prompts or not options.num_validation_images:
            return []
        with self._shown_weights(), run.evaluating(), without_base_lora():
            try:
                gallery = self._generate(prompts) if run.ranks.is_main or run.state.engine.is_sharded else []
                return self._store(title, gallery) if run.ranks.is_main else []
            except Exception as error:
                warn(f"The sample images of step {run.step} failed, which does not affect the training: {error!r}")
                return []

    def _generate(self, prompts: Sequence[str]) -> Gallery:
        run, options = self._run, self._options
        seeds = [self._seed(number) for number in range(options.num_validation_images)]
        gallery: Gallery = [(prompt, []) for prompt in prompts]
        for (row, (prompt, images)), seed in run.paced(itertools.product(enumerate(gallery), seeds)):
            seed_globally(seed)
            given = self._inputs_of(row)
            if callable(self._model):
                images.append(self._model(prompt, seed, *given))
            else:
                source = {"source": given[0]} if given else {}
                images += self._model.generate(prompt, [seed], options.validation_inference_steps, **source)
        return gallery

    def _store(self, title: str, gallery: Gallery) -> list[tuple[str, str]]:
        run, options = self._run, self._options
        step = run.step if run.checkpoints.step_of_result is None else run.checkpoints.step_of_result
        stem, stored = f"samples/step-{step:06d}", []
        for row, (prompt, images) in enumerate(gallery):
            for column, image in enumerate(images):
                stored.append((prompt, f"{stem}-prompt-{row}-{column}.png"))
                save_png(image, Path(options.output_dir, stored[-1][1]), prompt)
            for image in self._inputs_of(row):
                images.insert(0, image)
                save_png(image, Path(options.output_dir, f"{stem}-input-{row}.png"))
        save_png(labelled_grid(gallery), grid := Path(options.output_dir, f"{stem}.png"))
        say(f"Step {step}: samples in {grid}")
        run.trackers.each(lambda tracker: _send_gallery(tracker, title, gallery, run.step))
        return stored


def image_seed(*parts: int | str) -> int:
    return derive_seed(derive_seed(*parts))  # twice, as in stored runs, whose samples must stay comparable


def save_png(image: Image.Image, path: Path, prompt: str | None = None) -> None:
    """The report shows the prompt from the file, as a resumed run may have others."""
    text = PngInfo()
    if prompt is not None:
        text.add_itxt("Description", prompt.encode(errors="backslashreplace"))
    image.save(encoded := io.BytesIO(), "PNG", pnginfo=text)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, encoded.getvalue(), durable=False)


def _send_gallery(tracker: Any, title: str, gallery: Sequence[tuple[str, list[Image.Image]]], step: int) -> None:
    captioned = [(prompt, image) for prompt, images in gallery for image in images]
    if tracker.name == "tensorboard":
        width, height = (max(sides) for sides in zip(*(image.size for _, image in captioned), strict=True))
        padded = [np.asarray(image.convert("RGB").crop((0, 0, width, height))) for _, image in captioned]
        tracker.log_images({title: np.stack(padded)}, step, dataformats="NHWC")
    elif tracker.name == "wandb":
        import wandb  # slow to import, and most runs never need it

        tracker.log({title: [wandb.Image(image, caption=prompt) for prompt, image in captioned]}, step=step)
