"""The SD3 trainer's maths, prompts and flags."""

import math
import shutil
import struct

import pytest
import torch
from diffusers import StableDiffusion3Pipeline
from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.objectives import draw_sigmas
from tests.support.image_models import sd3_pipeline, write_pictures
from tests.support.training import assert_identical, differ, metrics, trained_weights
from tests.support.watching import count_calls, resized_mirrored_cropped, watch_passes, watch_updates


@pytest.fixture
def prior(tmp_path):
    folder = write_pictures(tmp_path / "class", count=3, seed=7)
    return {"with_prior_preservation": True, "class_data_dir": folder, "class_prompt": "a thing", "num_class_images": 3}


def assert_stock_conditioning(seen, model, length=256):
    pipeline = StableDiffusion3Pipeline.from_pretrained(model)
    tokens, _, pooled, _ = pipeline.encode_prompt(
        seen.batch.captions, None, None, do_classifier_free_guidance=False, max_sequence_length=length
    )
    torch.testing.assert_close(seen.kwargs["encoder_hidden_states"], tokens, atol=1e-5, rtol=0)
    torch.testing.assert_close(seen.kwargs["pooled_projections"], pooled, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("scheme", "precondition"), [("logit_normal", 1), ("mode", 0), ("sigma_sqrt", 1), ("cosmap", 0)]
)
def test_the_loss_is_flow_matching(train, models, pictures, monkeypatch, scheme, precondition):
    passes = watch_passes(monkeypatch)
    output = train(
        "sd3", max_train_steps=1, train_batch_size=5, weighting_scheme=scheme, precondition_outputs=precondition
    )
    (seen,), vae = passes, StableDiffusion3Pipeline.from_pretrained(models["sd3"]).vae
    batch, noisy = seen.batch, seen.args[0]

    rows = zip(batch.names, batch.views, strict=True)
    pixels = [resized_mirrored_cropped(pictures / name, view, Image.Resampling.BILINEAR) for name, view in rows]
    posterior = vae.encode(torch.stack(pixels)).latent_dist
    latents = (posterior.mean + posterior.std * batch.noise_like(noisy, "latent") - 0.0609) * 1.5305
    noise, sigma = batch.noise_like(noisy), seen.kwargs["timestep"].view(-1, 1, 1, 1) / 1000
    error = noisy - sigma * seen.output - latents if precondition else seen.output - (noise - latents)
    weight = {"sigma_sqrt": sigma**-2, "cosmap": 2 / (math.pi * (1 - 2 * sigma + 2 * sigma**2))}.get(scheme, 1)

    # Resizing rounds to 8 bits.
    torch.testing.assert_close(noisy, (1 - sigma) * latents + sigma * noise, atol=0.015, rtol=0)
    assert metrics(output)[1] == pytest.approx((weight * error**2).mean().item(), rel=1e-3)


@pytest.mark.parametrize("scheme", ["logit_normal", "mode", "sigma_sqrt", "cosmap"])
def test_sigmas_follow_the_schemes_density_and_the_models_shift(scheme):
    batch = ImageBatch([Draw(0, seed) for seed in range(3000)], *[None] * 9)
    levels = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
    places = {
        "logit_normal": torch.sigmoid(0.5 + 0.7 * torch.special.ndtri(levels)),
        "mode": 1 - levels - 1.0 * (torch.cos(math.pi * levels / 2) ** 2 - 1 + levels),
    }.get(scheme, levels)

    sigmas = draw_sigmas(batch, sd3_pipeline().scheduler, scheme, logit_mean=0.5, logit_std=0.7, mode_scale=1.0)

    unshifted = sigmas / (3 - 2 * sigmas)
    torch.testing.assert_close((1 - unshifted).quantile(levels), places.sort().values, atol=0.025, rtol=0)


@pytest.mark.parametrize("train_text_encoder", [True, False])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_each_row_gets_its_own_prompt_from_all_three_encoders(
    train, models, prior, monkeypatch, train_text_encoder, batch_size
):
    passes = watch_passes(monkeypatch)
    run = {"train_text_encoder": train_text_encoder, "train_batch_size": batch_size, "max_sequence_length": 20}
    output = train(
        "sd3", max_train_steps=1, caption_column="text", prior_loss_weight=0.25, precondition_outputs=0, **run, **prior
    )
    (seen,) = passes

    own = [f"picture number {name[8]}" for name in seen.batch.names[:batch_size]]
    assert seen.batch.captions == own + ["a thing"] * batch_size
    assert_stock_conditioning(seen, models["sd3"], length=20)
    subject, rest = ((seen.output - seen.batch.noise_like(seen.latents) + seen.latents) ** 2).chunk(2)
    assert metrics(output)[1] == pytest.approx((subject.mean() + 0.25 * rest.mean()).item(), rel=1e-5)


def test_at_a_negligible_encoder_rate_the_transformer_learns_as_with_frozen_encoders(train, prior):
    frozen = trained_weights(train("sd3", "frozen", max_train_steps=3, **prior))
    trained = trained_weights(train("sd3", max_train_steps=3, train_text_encoder=True, text_encoder_lr=1e-30, **prior))

    torch.testing.assert_close({key: trained[key] for key in frozen}, frozen, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variety",
    [{"widths": (32, 32)}, {"with_t5": False}, {"dual_attention_layers": (0,), "qk_norm": "rms_norm"}],
    ids=["equal widths", "no T5", "SD3.5"],
)
def test_other_models_are_conditioned_rightly_and_resume(train, tmp_path, monkeypatch, variety):
    sd3_pipeline(**variety).save_pretrained(tmp_path / "base")
    run = {"pretrained_model_name_or_path": tmp_path / "base", "train_text_encoder": True, "text_encoder_lr": 0.01}
    passes = watch_passes(monkeypatch)

    unbroken = train("sd3", max_train_steps=3, checkpointing_steps=2, **run)
    resumed = train("sd3", "resumed", max_train_steps=3, resume_from_checkpoint=unbroken / "checkpoint-2", **run)

    assert_identical(unbroken, resumed)
    weights = trained_weights(resumed)
    key = "text_model.encoder.layers.0.self_attn.q_proj.lora_B.weight"
    assert not torch.equal(weights[f"text_encoder.{key}"], weights[f"text_encoder_2.{key}"])
    if "with_t5" in variety:
        assert not passes[0].kwargs["encoder_hidden_states"][:, 77:].any()
        assert passes[0].kwargs["encoder_hidden_states"].shape == (2, 77 + 256, 96)
    else:
        assert_stock_conditioning(passes[0], tmp_path / "base")


@pytest.mark.slow
def test_eval_loss_clearly_falls(train):
    losses = metrics(
        train("sd3", eval_steps=60, max_train_steps=60, train_batch_size=5, learning_rate=0.02, rank=16), "eval_loss"
    )

    assert losses[60] < 0.9 * losses[0]


def test_crops_and_flips_are_drawn_anew_each_epoch_and_each_repeat(train, tmp_path, monkeypatch):
    passes = watch_passes(monkeypatch)
    folder = write_pictures(tmp_path / "wide", count=1, sizes=[(64, 16)])
    (folder / "notes.docx").write_text("no image")

    train("sd3", instance_data_dir=folder, random_flip=True, repeats=2, max_train_steps=None, num_train_epochs=5)

    views = [view for seen in passes for view in seen.batch.views]
    assert len(views) == 10
    assert len({view.left for view in views}) > 5
    assert {view.flipped for view in views} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_cached_latents_stay_with_their_captions(train, monkeypatch, precision):
    passes = watch_passes(monkeypatch)
    train("sd3", cache_latents=True, caption_column="text", mixed_precision=precision, max_train_steps=6)

    moments = {}
    for batch in (seen.batch for seen in passes):
        assert batch.captions == [f"picture number {name[8]}" for name in batch.names]
        moments.update(
            {name: key for name, key in zip(batch.names, batch.cache_keys, strict=True) if name not in moments}
        )
        assert batch.cache_keys == [moments[name] for name in batch.names]
    assert all(all(seen.batch.is_cached) for seen in passes[3:])
    assert len(set(moments.values())) == 5


def test_bf16_with_upcast_before_saving_goes_on_after_a_checkpoint(train, capsys):
    output = train("sd3", mixed_precision="bf16", upcast_before_saving=True, checkpointing_steps=1)

    assert list(metrics(output)) == [1, 2]
    assert "always saved in float32" in capsys.readouterr().out


def test_blocks_and_layers_narrow_the_adapter(train):
    def layers(**choice):
        return {key.split(".", 2)[2].partition(".lora")[0] for key in trained_weights(train("sd3", **choice))}

    assert layers(lora_blocks="0", lora_layers="attn.to_k,ff.net.2") == {"0.attn.to_k", "0.ff.net.2"}
    last = {"to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj"}
    assert layers(lora_blocks="1") == {f"1.attn.{name}" for name in last}
    with pytest.raises(InputError, match="from 0 to 1"):
        layers(lora_blocks="2")


def test_the_encoders_have_their_own_rate_and_decay(train, monkeypatch):
    updates = watch_updates(monkeypatch)
    train("sd3", train_text_encoder=True, text_encoder_lr=3e-5, adam_weight_decay_text_encoder=0.3, scale_lr=True)

    assert [(group["lr"], group["weight_decay"]) for group in updates[0].groups] == [
        (2e-3, 1e-4),
        (3e-5, 0.3),
        (3e-5, 0.3),
    ]


@pytest.mark.slow
def test_prodigy_gets_its_flags_and_resumes_exactly(train):
    run = {"optimizer": "Prodigy", "learning_rate": 1, "train_text_encoder": True, "prodigy_decouple": "False"}
    unbroken = train("sd3", max_train_steps=22, checkpointing_steps=20, prodigy_beta3=0.9999, **run)
    resumed = train(
        "sd3",
        "resumed",
        max_train_steps=22,
        resume_from_checkpoint=unbroken / "checkpoint-20",
        prodigy_beta3=0.9999,
        **run,
    )

    group = torch.load(unbroken / "checkpoint-20" / "optimizer.bin")["param_groups"][1]
    assert (group["decouple"], group["beta3"], group["lr"]) == (False, 0.9999, 1)
    assert group["d"] > group["d0"]
    assert_identical(unbroken, resumed)


def test_8_bit_adam_is_used(train):
    assert differ(train("sd3", "plain", rank=128), train("sd3", rank=128, use_8bit_adam=True))


@pytest.mark.slow
def test_class_images_are_generated_once_and_an_interrupted_round_goes_on(train, prior, tmp_path, monkeypatch):
    run = prior | {"class_data_dir": tmp_path / "generated", "sample_batch_size": 1, "max_train_steps": 1}
    train("sd3", **run)
    complete = shutil.copytree(tmp_path / "generated", tmp_path / "complete")
    (tmp_path / "generated" / "class-00001.png").unlink()
    painted = count_calls(monkeypatch, Family, "generate_with")

    train("sd3", **run)
    train("sd3", **run)

    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert len(painted) == 1
    assert contents(tmp_path / "generated") == contents(complete)
    assert len(set(contents(complete).values())) == 3


@pytest.mark.slow
def test_only_class_images_of_this_prompt_and_base_and_the_users_own_are_used(train, models, tmp_path, monkeypatch):
    (folder := tmp_path / "class").mkdir()
    for name in ("mine.png", "class-00000.png"):  # the second was generated before there were records
        Image.new("RGB", (16, 16), "red").save(folder / name)
    other_base = shutil.copytree(models["sd3"], tmp_path / "base")
    with next((other_base / "transformer").glob("*.safetensors")).open("r+b") as file:
        file.seek(-4, 2)
        file.write(struct.pack("f", 0.5))
    monkeypatch.setattr("steadytrain.diffusion.class_images.CLASS_IMAGE_STEPS", 1)
    passes = watch_passes(monkeypatch)

    def used(prompt, **changes):
        run = {"with_prior_preservation": True, "class_data_dir": folder, "num_class_images": 2, "max_train_steps": 1}
        train("sd3", f"out-{len(passes)}", class_prompt=prompt, train_batch_size=5, **run, **changes)
        return set(passes[-1].batch.names[5:]) - {"mine.png"}

    assert used("a dog") == {"class-00001.png"}
    assert used("a woman") == {"class-00002.png"}
    assert used("a dog", pretrained_model_name_or_path=other_base) == {"class-00003.png"}
    assert used("a woman") == {"class-00002.png"}
    assert used("a cat", data_rules=1) == {"class-00000.png"}


def test_impossible_settings_are_refused(train, pictures):
    for change, message in (
        ({"resolution": 400}, "at most 192"),
        ({"with_prior_preservation": True}, "--class_data_dir and --class_prompt"),
        ({"dataset_name": pictures}, "either --instance_data_dir or --dataset_name"),
        ({"optimizer": "lion"}, "AdamW or Prodigy"),
    ):
        with pytest.raises(InputError, match=message):
            train("sd3", **change)
