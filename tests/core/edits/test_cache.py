"""A cache entry is used only by the code and the settings that made it."""

import inspect
import re
import sys

import pytest
import torch
from transformers import CLIPTextModel

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.diffusion.data import buckets
from steadytrain.diffusion.data.dataset import TrainingImages
from steadytrain.diffusion.encoders.identity import IMAGE_OPTIONS
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from steadytrain.parler.modeling.codec import AudioCodec
from tests.support.speech import GOLDEN, parler_arguments, write_clips
from tests.support.training import assert_identical, differ, run_command, run_file, script_path, trained_weights
from tests.support.watching import count_calls

FIXED = {"center_crop": True, "deterministic": True, "max_train_steps": 2}
OWN_READER = """
 model = ...
+from steadytrain.api.images import CachedTextEncoder
+def final_states(encoder, tokens):
+    return (encoder(tokens, output_hidden_states=True).hidden_states[-1 - options.noise_offset.is_integer()],)
+model.encoders["text_encoder"] = CachedTextEncoder(run.runtime, model.pipeline, "text_encoder", final_states)
"""
EDITS = {
    "a patched forward pass": """
         model = ...
        +from transformers import CLIPTextModel
        +forward = CLIPTextModel.forward
        +CLIPTextModel.forward = lambda encoder, tokens: (forward(encoder, tokens)[0] * 2,)
        """,
    "a reader with the name of ours": OWN_READER,
    "a random reader": OWN_READER.replace("options.noise_offset.is_integer()", "random.randrange(3)"),
    "a subclass of the text encoder": """
         model = ...
        +class Shouting(type(model.encoders["text_encoder"])):
        +    def _tokenize(self, texts):
        +        return super()._tokenize([text + "!" for text in texts])
        +model.encoders["text_encoder"].__class__ = Shouting
        """,
    "a subclass of the VAE": """
         model = ...
        +class Dimming(type(model.vae)):
        +    def _moments(self, pixels, *rest):
        +        return super()._moments(pixels // 2, *rest)
        +model.vae.__class__ = Dimming
        """,
    "another decoder": """
         data = ...
        +decode = data.training._decode
        +data.training._decode = lambda *file: decode(*file).convert("L").convert("RGB")
        """,
    "a random decoder": """
         data = ...
        +decode = data.training._decode
        +data.training._decode = lambda *file: decode(*file).rotate(random.uniform(0, 90))
        """,
    "replaced pixels": "-latents = ...\n+batch.pixels = batch.pixels.flip(-2)\n+latents = model.encode_images(batch)",
    "pixels changed in place": "-latents = ...\n+batch.pixels[0] //= 2\n+latents = model.encode_images(batch)",
    "a pixel loss": " errors = ...\n+errors = errors * (batch.pixels / 255).flatten(1).mean(dim=1)",
}


UNCACHED = []  # the unedited script's run, which is the same for all edits


@pytest.mark.slow_except(*list(EDITS)[::3])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_neither_uses_nor_spoils_the_entries_of_the_unedited_script(edit, run, monkeypatch, name):
    edited, plain, forward = edit(EDITS[name]), edit(""), CLIPTextModel.forward

    def train(script, name, **changes):
        with monkeypatch.context() as undone:
            undone.setattr(CLIPTextModel, "forward", forward)
            return run(script, name, **FIXED, **changes)

    edited_cold, plain_after, edited_warm = train(edited, "a"), train(plain, "b"), train(edited, "c")

    assert differ(edited_cold, plain_after)
    UNCACHED[:] = UNCACHED or [trained_weights(train(plain, "d", no_cache=True))]
    torch.testing.assert_close(trained_weights(plain_after), UNCACHED[0], rtol=0, atol=0)
    assert_identical(edited_warm, edited_cold)


def test_an_edited_script_measures_the_images_for_itself(edit, run, monkeypatch):
    measured = count_calls(monkeypatch, buckets, "_measure")
    for change in ("", "", " model = ...\n+# An edit."):
        run(edit(change), aspect_buckets=True, dry_run=True)

    assert [len(indices) for _, indices in measured] == [5, 0, 5]


def test_a_script_may_read_one_encoder_in_two_ways(edit, run):
    script = edit("""
         model.precompute...
        +from steadytrain.api.images import CachedTextEncoder
        +twice = CachedTextEncoder(run.runtime, model.pipeline, "text_encoder", lambda clip, ids: 2 * clip(ids)[0])
        +torch.testing.assert_close(2 * model.encode_text(["a"])["prompt_embeds"], twice(["a"])[0])
        """)
    run(script, max_train_steps=1)


@pytest.mark.parametrize("trainer", ["full", "controlnet", "flux"])
def test_other_settings_of_the_training_find_the_cache_warm(train, monkeypatch, trainer):
    run = {"center_crop": True, "train_batch_size": 5, "max_train_steps": 1}
    train(trainer, **run)
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")

    train(trainer, "warm", **run, learning_rate=0.1, seed=2, rank=2 if trainer == "flux" else None)

    assert {call[1] for call in loads} <= {"unet", "transformer"}


def test_speech_is_encoded_again_for_an_edited_script_and_not_for_other_settings(tmp_path, monkeypatch):
    encoded, script = count_calls(monkeypatch, AudioCodec, "encode"), tmp_path / "speech.py"
    places = {"model_name_or_path": GOLDEN / "v1", "output_dir": tmp_path / "out"}
    places["train_dataset_name"] = write_clips(tmp_path / "clips", count=2)

    run_file(script_path("parler"), parler_arguments(**places, preprocessing_only=True))
    run_file(script_path("parler"), parler_arguments(**places, max_steps=1, learning_rate=0.1, seed=3))
    assert len(encoded) == 2

    script.write_text(script_path("parler").read_text() + "# An edit.\n")
    run_file(script, parler_arguments(**places | {"output_dir": tmp_path / "other"}, preprocessing_only=True))
    assert len(encoded) == 4


@pytest.mark.slow
def test_an_edit_inside_a_copied_package(flags, tmp_path):
    steadytrain_command(["copy", "train_text_to_image_lora", str(tmp_path / "copy")])
    path = tmp_path / "copy/steadytrain/diffusion/encoders/text.py"
    script = [sys.executable, tmp_path / "copy/train_text_to_image_lora.py"]
    run_command([*script, *flags(name="before", **FIXED)])
    path.write_text(path.read_text().replace("(model(tokens)[0],)", "(model(tokens)[0] * 2,)"))

    run_command([*script, *flags(**FIXED)])

    assert differ(tmp_path / "before", tmp_path / "out")


def test_every_option_on_the_way_from_a_file_to_its_pixels_is_in_the_key():
    steps = (TrainingImages._pixels, TrainingImages._shrunk, TrainingImages._layer, TrainingImages._decode)
    read = set(re.findall(r"options\.(\w+)", "".join(map(inspect.getsource, steps))))

    assert read | {"masked_loss"} == set(IMAGE_OPTIONS)
