"""A run's samples follow the validation flags as the stock pipeline follows its arguments."""

import pytest
from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.diffusion.validation import image_seed
from tests.diffusion.test_families import STOCK_SETTINGS, TRAINERS, difference, opened, stock_image
from tests.support.training import assert_identical

SAMPLES = {"validation_prompt": "a cat", "num_validation_images": 1, "validation_inference_steps": 2}
SETTINGS = {"negative_prompt": "a blurred dog", "guidance_scale": 2.5, "width": 24, "height": 16}
FLAGS = SAMPLES | {f"validation_{name}": value for name, value in SETTINGS.items()}
QUICK = ("sd",)


def stock_settings(name):
    settings = STOCK_SETTINGS.get(name, {}) | SETTINGS
    if name in ("flux", "qwen_image"):
        settings["true_cfg_scale"] = settings.pop("guidance_scale")
    return settings


def stock_sample(name, stock, seed):
    settings = stock_settings(name)
    if name == "flux2_klein":  # its pipeline takes the negative prompt only as embeddings
        negative = stock.encode_prompt(settings.pop("negative_prompt"), max_sequence_length=64)[0]
        settings["negative_prompt_embeds"] = negative
    return stock_image(stock, "a cat", seed, **settings)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TRAINERS]
)
def test_step_0_shows_the_base_model_with_the_chosen_settings(name, models, train):
    output = train(TRAINERS[name], validation_at_start=True, max_train_steps=1, learning_rate=0.1, **FLAGS)
    first = Image.open(output / "samples/step-000000-prompt-0-0.png")
    assert difference(first, stock_sample(name, opened(name, models)[1], image_seed(1, "sample", 0))) <= 1


def test_the_first_samples_change_nothing_and_are_not_made_again_on_a_resume(train):
    plain, drawn = train(name="plain"), train(validation_at_start=True, max_train_steps=1, **FLAGS)
    (drawn / "samples/step-000000.png").unlink()
    train(validation_at_start=True, resume_from_checkpoint="latest", **FLAGS)
    assert_identical(plain, drawn)
    assert not (drawn / "samples/step-000000.png").exists()


def test_a_controlnet_gets_its_hint_at_the_chosen_size(train, pairs):
    output = train("controlnet", max_train_steps=0, validation_image=next(pairs.rglob("*.png")), **FLAGS)
    assert {Image.open(path).size for path in output.glob("samples/step-000000-*.png")} == {(24, 16)}


@pytest.mark.parametrize(
    ("trainer", "changes", "cause"),
    [
        ("lora", {"validation_width": 20}, "--validation_width must be a multiple of 8"),
        ("lora", {"validation_guidance_scale": 1}, "only with --validation_guidance_scale above 1"),
        ("sd3", {"validation_height": 200}, "--validation_height must be at most 192"),
        ("flux", {"validation_guidance_scale": None}, "only with --validation_guidance_scale above 1"),
    ],
)
def test_a_setting_that_the_pipeline_would_not_follow_is_refused(train, trainer, changes, cause):
    with pytest.raises(InputError, match=cause):
        train(trainer, **FLAGS | changes)
