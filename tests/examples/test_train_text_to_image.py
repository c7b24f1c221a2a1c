"""Full fine-tuning: the moving average, DREAM, perturbation, and the pipeline that comes out."""

import shutil

import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.training_utils import EMAModel

from steadytrain.core.errors import InputError
from tests.support.image_models import sd_pipeline
from tests.support.training import assert_identical, metrics, trained_weights
from tests.support.watching import watch_passes


@pytest.mark.slow
@pytest.mark.parametrize("kind", [{}, {"foreach_ema": True, "offload_ema": True}], ids=str)
def test_the_result_is_the_moving_average_and_it_resumes_exactly(device, train, kind):
    run = {"use_ema": True, "max_train_steps": 4, **kind}
    output = train("full", checkpointing_steps=1, **run)

    average = trained_weights(output / "checkpoint-1")
    for step in (2, 3, 4):
        decay, live = step / (9 + step), trained_weights(output / f"checkpoint-{step}")
        average = {key: decay * average[key] + (1 - decay) * live[key] for key in live}
    torch.testing.assert_close(trained_weights(output), average, atol=1e-6, rtol=0)
    assert EMAModel.from_pretrained(output / "checkpoint-4" / "unet_ema", UNet2DConditionModel).optimization_step == 4
    assert_identical(output, train("full", "resumed", resume_from_checkpoint=output / "checkpoint-2", **run))


def test_the_output_is_a_pipeline_that_knows_its_prediction_type(train):
    output = train("full", prediction_type="v_prediction", validation_prompts=["a", "b"], validation_inference_steps=1)

    pipeline = StableDiffusionPipeline.from_pretrained(output)
    assert pipeline.scheduler.config.prediction_type == "v_prediction"
    assert pipeline("a", num_inference_steps=1).images[0].size == (16, 16)
    assert len(list((output / "samples").glob("*prompt*"))) == 2


@pytest.mark.parametrize("flag", ["input_perturbation", "dream_training"])
def test_perturbation_and_dream_follow_their_papers(train, models, monkeypatch, flag):
    passes = watch_passes(monkeypatch)
    run = {"dream_training": True, "dream_detail_preservation": 2} if flag == "dream_training" else {flag: 0.1}
    output = train("full", max_train_steps=1, mixed_precision="no", **run)
    (seen,), pipeline = passes, StableDiffusionPipeline.from_pretrained(models["full"])
    noisy, timesteps, text = seen.args

    kept = DDPMScheduler.from_config(pipeline.scheduler.config).alphas_cumprod[timesteps].view(-1, 1, 1, 1)
    signal, spread, noise = kept.sqrt() * seen.latents, (1 - kept).sqrt(), seen.batch.noise_like(noisy)
    if flag == "dream_training":
        with torch.no_grad():
            added = target = noise + spread**2 * (
                noise - pipeline.unet(signal + spread * noise, timesteps, text).sample
            )
    else:
        added, target = noise + 0.1 * seen.batch.noise_like(noisy, "perturbation"), noise

    torch.testing.assert_close(noisy, signal + spread * added, atol=1e-4, rtol=0)
    assert metrics(output)[1] == pytest.approx(((seen.output - target) ** 2).mean().item(), rel=1e-4)


def test_dream_trains_under_autocast(device, train):
    assert min(metrics(train("full", dream_training=True, mixed_precision="bf16"), "grad_norm").values()) > 0


def test_revisions_choose_the_trained_unet_and_the_rest(train, hub, tmp_path):
    for seed, branch in enumerate(["main", "ema", "non-ema"]):
        sd_pipeline(seed).save_pretrained(tmp_path / branch)
        hub.host("someone/model", tmp_path / branch, branch)
    run = {"pretrained_model_name_or_path": "someone/model", "cache_dir": tmp_path / "cache", "revision": "ema"}

    output = train("full", non_ema_revision="non-ema", use_ema=True, learning_rate=0, checkpointing_steps=2, **run)

    assert_identical(output / "checkpoint-2", tmp_path / "non-ema")
    torch.testing.assert_close(
        StableDiffusionPipeline.from_pretrained(output).vae.state_dict(), sd_pipeline(1).vae.state_dict()
    )


@pytest.mark.slow
def test_a_sharded_variant_on_the_hub_gives_a_pipeline_that_loads_plainly(train, hub, tmp_path):
    sd_pipeline(1).save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="100KB")
    sd_pipeline(2).save_pretrained(tmp_path / "plain")
    shutil.copytree(tmp_path / "plain", tmp_path / "base", dirs_exist_ok=True)
    hub.host("someone/model", tmp_path / "base")

    output = train("full", pretrained_model_name_or_path="someone/model", variant="fp16", cache_dir=tmp_path / "cache")

    trained, base = StableDiffusionPipeline.from_pretrained(output), sd_pipeline(1)
    for role in ("vae", "text_encoder"):
        torch.testing.assert_close(getattr(trained, role).state_dict(), getattr(base, role).state_dict())
    assert all(".fp16" in path.name for path in (tmp_path / "cache").rglob("*.safetensors"))


def test_settings_that_would_fail_or_do_harm_are_refused(train, models, tmp_path):
    sd_pipeline().save_pretrained(tmp_path / "out")
    with pytest.raises(InputError, match="lies where this run writes"):
        train("full", pretrained_model_name_or_path=tmp_path / "out")
    with pytest.raises(InputError, match="only for epsilon"):
        train("full", dream_training=True, prediction_type="v_prediction")
    with pytest.raises(InputError, match="another trainer"):
        train("full", resume_from_checkpoint=train(name="lora", checkpointing_steps=2) / "checkpoint-2")


def test_a_base_model_stored_in_fp16_gives_a_pipeline_that_runs_as_loaded(train, tmp_path):
    sd_pipeline().to(torch.float16).save_pretrained(tmp_path / "half", variant="fp16")
    output = train("full", pretrained_model_name_or_path=tmp_path / "half", variant="fp16")

    assert StableDiffusionPipeline.from_pretrained(output)("x", num_inference_steps=1).images[0].size == (16, 16)
