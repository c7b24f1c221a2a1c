"""The SD LoRA trainer's flags do what they say."""

import json
import math
import shutil

import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.support.image_models import sd_pipeline, write_pictures
from tests.support.training import ADAPTER, assert_alike, assert_identical, differ, metrics, train_in_process
from tests.support.watching import count_calls, resized_mirrored_cropped, watch_passes, watch_updates


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(("snr_gamma", "noise_offset"), [(None, 0), (0.3, 0.5)])
def test_the_loss_is_the_published_formula(
    train, models, pictures, monkeypatch, prediction_type, snr_gamma, noise_offset
):
    passes = watch_passes(monkeypatch)
    run = {"prediction_type": prediction_type, "snr_gamma": snr_gamma, "noise_offset": noise_offset}
    output = train(max_train_steps=1, train_batch_size=5, random_flip=True, **run)
    (seen,), pipeline = passes, StableDiffusionPipeline.from_pretrained(models["lora"])
    batch, (noisy, timesteps, text) = seen.batch, seen.args

    pixels = [
        resized_mirrored_cropped(pictures / name, view) for name, view in zip(batch.names, batch.views, strict=True)
    ]
    posterior = pipeline.vae.encode(torch.stack(pixels)).latent_dist
    latents = 0.18215 * (posterior.mean + posterior.std * batch.noise_like(noisy, "latent"))
    noise = batch.noise_like(noisy) + noise_offset * batch.noise_like(torch.empty(5, 4, 1, 1), "offset")
    kept = DDPMScheduler.from_config(pipeline.scheduler.config).alphas_cumprod[timesteps].view(-1, 1, 1, 1)
    target = noise if prediction_type == "epsilon" else kept.sqrt() * noise - (1 - kept).sqrt() * latents
    snr = kept / (1 - kept)
    weight = snr.clamp(max=snr_gamma) / (snr if prediction_type == "epsilon" else snr + 1) if snr_gamma else 1

    assert batch.captions == [f"picture number {name[8]}" for name in batch.names]
    torch.testing.assert_close(text, pipeline.encode_prompt(batch.captions, "cpu", 1, False)[0])
    torch.testing.assert_close(noisy, kept.sqrt() * latents + (1 - kept).sqrt() * noise, atol=2e-3, rtol=0)
    assert metrics(output)[1] == pytest.approx((weight * (seen.output - target) ** 2).mean().item(), rel=1e-3)


def test_accumulation_gives_the_step_of_one_large_batch(train):
    run = {"max_train_steps": 4, "lr_scheduler": "linear", "lr_warmup_steps": 2}
    whole = train(name="whole", train_batch_size=3, **run)
    split = train(name="split", train_batch_size=1, gradient_accumulation_steps=3, **run)

    assert metrics(split) == pytest.approx(metrics(whole), rel=1e-5)
    assert metrics(split, "grad_norm") == pytest.approx(metrics(whole, "grad_norm"), rel=1e-3)
    assert metrics(split, "lr") == pytest.approx({1: 0, 2: 5e-4, 3: 1e-3, 4: 5e-4})
    assert_alike(whole, split)


def test_clipping_holds_at_every_step(train, monkeypatch):
    updates = watch_updates(monkeypatch)
    output = train(max_grad_norm=1e-3, max_train_steps=3)

    assert min(metrics(output, "grad_norm").values()) > 2e-3
    for update in updates:
        assert torch.nn.utils.get_total_norm(update.gradients).item() == pytest.approx(1e-3, rel=1e-3)


def test_the_optimizer_gets_its_flags(train, monkeypatch):
    updates = watch_updates(monkeypatch)
    train(
        adam_beta1=0.5,
        adam_beta2=0.6,
        adam_epsilon=0.1,
        adam_weight_decay=0.2,
        scale_lr=True,
        gradient_accumulation_steps=3,
    )

    group = updates[0].groups[0]
    assert (group["betas"], group["eps"], group["weight_decay"], group["lr"]) == ((0.5, 0.6), 0.1, 0.2, 6e-3)


def test_epochs_and_max_train_samples_set_the_length(train, monkeypatch):
    passes = watch_passes(monkeypatch)
    train(max_train_steps=None, num_train_epochs=2, max_train_samples=3)

    assert [len(seen.batch.names) for seen in passes] == [2, 1, 2, 1]
    assert len({name for seen in passes for name in seen.batch.names}) == 3


def test_gradient_checkpointing_is_on_and_changes_nothing(train, monkeypatch):
    plain = train(name="plain", lora_dropout=0.2)
    passes = watch_passes(monkeypatch)

    assert_alike(plain, train(lora_dropout=0.2, gradient_checkpointing=True), tolerance=1e-6)
    assert passes[0].model.is_gradient_checkpointing


def test_a_caption_is_drawn_from_its_list_anew_each_epoch(train, tmp_path, monkeypatch):
    folder = write_pictures(tmp_path / "lists", count=1)
    (folder / "metadata.jsonl").write_text(json.dumps({"file_name": "picture-0.png", "words": ["one", "two"]}))
    passes = watch_passes(monkeypatch)

    train(train_data_dir=folder, caption_column="words", caption_dropout=0.3, max_train_steps=12)

    assert {seen.batch.captions[0] for seen in passes} == {"one", "two", ""}


def test_a_variant_reaches_every_component(train, tmp_path):
    sd_pipeline(seed=5).save_pretrained(tmp_path / "both", variant="special")
    sd_pipeline(seed=5).save_pretrained(tmp_path / "same")
    sd_pipeline(seed=6).save_pretrained(tmp_path / "both")

    chosen = train(pretrained_model_name_or_path=tmp_path / "both", variant="special")

    assert_identical(chosen, train(name="reference", pretrained_model_name_or_path=tmp_path / "same"))
    with pytest.raises(InputError, match=r"--variant.*'fp16'"):
        train(pretrained_model_name_or_path=tmp_path / "both", variant="fp16")


def test_the_summary_opens_the_run(train, capsys):
    train(mixed_precision="bf16")

    printed = capsys.readouterr()
    for line in (
        "Device     cpu",
        "bf16 (from --mixed_precision)",
        "5 images from",
        "Steps      2;",
        "8,192 parameters",
    ):
        assert line in printed.out
    assert "2/2" in printed.err


@pytest.mark.parametrize(
    "flag",
    [
        "enable_xformers_memory_efficient_attention",
        "allow_tf32",
        "local_rank",
        "revision",
        "lr_warmup_steps",
        "hub_model_id",
        "num_train_epochs",
    ],
)
def test_a_flag_that_cannot_matter_says_so(train, capsys, flag):
    train(dry_run=True, **{flag: 1})

    assert f"--{flag} has no effect" in capsys.readouterr().out


def test_bad_input_is_refused_before_any_model_loads(train, models, tmp_path, monkeypatch):
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")
    broken = write_pictures(tmp_path / "broken")
    (broken / "picture-3.png").write_bytes(b"no picture")
    (tmp_path / "file").touch()

    for change, message in (
        ({"train_data_dir": broken}, "picture-3.png.*--skip_bad_samples"),
        ({"train_data_dir": None}, "--train_data_dir or --dataset_name"),
        ({"caption_column": "words"}, "words"),
        ({"pretrained_model_name_or_path": models["sdxl"]}, "use train_text_to_image_lora_sdxl.py"),
        ({"pretrained_model_name_or_path": tmp_path}, "model_index.json"),
        ({"resume_from_checkpoint": "checkpoint-7"}, "no folder checkpoint-7"),
        ({"init_lora": tmp_path / "none.safetensors"}, "--init_lora"),
        ({"report_to": "tensorbored"}, "Did you mean tensorboard"),
        ({"output_dir": tmp_path / "file"}, "--output_dir"),
        ({"lora_layers": "to_qq"}, "Did you mean to_q"),
        ({"resolution": 1}, "--resolution must be at least 2"),
        ({"lr_scheduler": "polynomial", "learning_rate": 1e-9}, "--lr_scheduler polynomial"),
    ):
        with pytest.raises(InputError, match=message):
            train(**change)
    assert loads == []


@pytest.mark.slow
def test_eval_loss_depends_only_on_the_weights(train, tmp_path, monkeypatch):
    held_out = write_pictures(tmp_path / "held-out", count=2, seed=9)
    run = {"eval_steps": 2, "eval_data_dir": held_out, "max_train_steps": 3, "lora_dropout": 0.5}
    levels = count_calls(monkeypatch, DDPMScheduler, "add_noise")

    still = metrics(train(learning_rate=0, **run), "eval_loss")
    learning = metrics(train(name="other", seed=2, learning_rate=1e-2, train_batch_size=4, **run), "eval_loss")

    assert still == dict.fromkeys([0, 2, 3], still[0])
    assert learning[0] == pytest.approx(still[0], rel=1e-5)
    assert learning[3] < learning[0]
    timesteps = torch.cat([call[3] for call in levels[:16]])
    assert timesteps.tolist() == [math.floor(1000 * (place + 0.5) / 32) for place in range(32)]


def test_the_held_out_fraction_is_never_trained_on(train, monkeypatch):
    passes = watch_passes(monkeypatch)
    output = train(eval_fraction=0.4, max_train_steps=4)

    assert len({name for seen in passes for name in seen.batch.names}) == 3
    assert list(metrics(output, "eval_loss")) == [0, 4]


@pytest.mark.parametrize(("every", "steps"), [({"validation_epochs": 2}, [1, 3, 4]), ({"validation_steps": 2}, [2, 4])])
def test_samples_are_drawn_when_due_for_each_prompt(train, every, steps):
    samples = {"validation_prompts": ["a", "b/../<c>"], "num_validation_images": 1, "validation_inference_steps": 1}
    output = train(train_batch_size=5, max_train_steps=4, **samples, **every)

    expected = {f"step-{step:06d}{part}.png" for step in steps for part in ("", "-prompt-0-0", "-prompt-1-0")}
    assert {path.name for path in (output / "samples").iterdir()} == expected
    assert Image.open(output / "samples" / "step-000004-prompt-1-0.png").size == (16, 16)


def test_the_adapter_is_saved_before_the_last_samples_and_survives_their_failure(train, tmp_path, monkeypatch, capsys):
    def fail(*arguments):
        raise RuntimeError(f"adapter saved: {(tmp_path / 'out' / ADAPTER).exists()}")

    monkeypatch.setattr(Family, "generate", fail)
    train(validation_prompt="x")

    assert "adapter saved: True" in capsys.readouterr().err


def test_the_resolved_options_repeat_the_run(train, tmp_path):
    first = train(seed=None, random_flip=True, rank=2)

    train_in_process("lora", ["--config", str(first / "options.json"), f"--output_dir={tmp_path / 'again'}"])

    assert (first / ADAPTER).read_bytes() == (tmp_path / "again" / ADAPTER).read_bytes()


@pytest.mark.slow
def test_the_resize_filter_and_background_reach_the_model(train, pictures, tmp_path):
    folder = shutil.copytree(pictures, tmp_path / "transparent")
    Image.new("RGBA", (20, 20), (255, 0, 0, 0)).save(folder / "picture-0.png")
    run = {"train_data_dir": folder, "train_batch_size": 5, "center_crop": True}
    plain = train(**run)

    assert differ(plain, train(name="black", background_color="black", **run))
    assert differ(plain, train(name="nearest", image_interpolation_mode="nearest_exact", **run))


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "full", "sdxl"])
def test_the_unweighted_loss_compares_with_a_run_without_weighting(train, trainer):
    weighted, plain = (train(trainer, str(gamma), snr_gamma=gamma, eval_steps=2) for gamma in (1, None))

    assert metrics(weighted, "eval_unweighted_loss")[0] == metrics(plain, "eval_loss")[0]
    assert metrics(weighted, "eval_loss")[0] < metrics(plain, "eval_loss")[0]
    assert metrics(weighted, "unweighted_loss")[1] == metrics(plain)[1]


@pytest.mark.parametrize(("every", "rounds"), [(-1, 2), (0, 1)])
def test_validation_epochs_below_one(train, every, rounds):
    samples = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 1}
    output = train(validation_epochs=every, max_train_samples=2, **samples)

    assert len(list(output.glob("samples/*-prompt-*"))) == rounds


def test_no_flag_is_advised_that_the_script_lacks(train):
    adapter = train("sdxl", "start", train_text_encoder=True)

    with pytest.raises(InputError, match="another trainer"):
        train(init_lora=adapter)
    with pytest.raises(InputError, match="Add --train_text_encoder"):
        train("sdxl", init_lora=adapter)
