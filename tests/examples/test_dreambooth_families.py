"""The DreamBooth trainers for FLUX, Qwen-Image, Z-Image and SDXL, against stock diffusers and its scripts' faults."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, EDMDPMSolverMultistepScheduler, EDMEulerScheduler
from PIL import Image
from safetensors.torch import load_file

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.support.image_models import write_pictures
from tests.support.training import ADAPTER, FLOW_TRAINERS, assert_identical, differ, metrics, trained_weights
from tests.support.watching import count_calls, watch_predictions, watch_updates

TRAINERS = [*FLOW_TRAINERS, "sdxl_dreambooth"]
each_trainer = pytest.mark.parametrize("trainer", TRAINERS)
each_flow = pytest.mark.parametrize("trainer", FLOW_TRAINERS)
SAMPLES = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2}


@pytest.fixture
def prior(tmp_path):
    folder = write_pictures(tmp_path / "class", 7, [(40, 16)], seed=1)
    return {"with_prior_preservation": True, "class_data_dir": folder, "class_prompt": "a", "num_class_images": 7}


def stock_pipeline(models, trainer):
    return DiffusionPipeline.from_pretrained(models[trainer])


@pytest.mark.slow
@each_trainer
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_from_the_launcher_validates_and_resumes_mid_epoch(
    device, train, monkeypatch, trainer, precision
):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    run = {"max_train_steps": 4, "checkpointing_steps": 2, "gradient_checkpointing": True, "random_flip": True}
    run |= {"train_text_encoder": trainer in ("flux", "sdxl_dreambooth") or None, "caption_column": "text"}
    updates = watch_updates(monkeypatch)

    whole = train(trainer, "whole", **run, **SAMPLES, validation_steps=1, eval_steps=4)
    resumed = train(trainer, **run, resume_from_checkpoint=whole / "checkpoint-2")
    steps = len(updates)
    train(trainer, **run, resume_from_checkpoint="latest")

    assert_identical(whole, resumed)
    assert 0 < steps == len(updates)
    assert all(update.dtypes == {torch.float32} for update in updates)
    assert (whole / "samples/step-000001.png").exists()
    assert max(filter(None, metrics(whole, "grad_norm").values())) < 100  # no scaled gradient is counted


@pytest.mark.slow
@each_trainer
@pytest.mark.parametrize("captions", [None, "text"], ids=["one prompt", "captions"])
def test_each_image_keeps_its_prompt_and_size_and_all_class_images_are_used(
    train, prior, monkeypatch, trainer, captions
):
    seen = watch_predictions(monkeypatch)
    run = {"caption_column": captions, "cache_latents": True, "train_text_encoder": trainer == "flux" or None}

    train(trainer, max_train_steps=4, **prior, **run, snr_gamma=5 if trainer == "sdxl_dreambooth" else None)

    used = set()
    for batch, text in ((call.batch, call.text["prompt_embeds"]) for call in seen):
        half = len(batch.names) // 2
        own = [f"picture number {name[-5]}" if captions else "a sks thing" for name in batch.names[:half]]
        assert batch.captions == own + ["a"] * half
        assert len(text) == 2 * half
        assert torch.equal(text[half], text[-1])
        assert {view.original for view in batch.views[half:]} == {(40, 16)}
        used.update(batch.names[half:])
    assert len(used) == 7


@pytest.mark.slow_except("flux")
@each_trainer
def test_no_image_is_dropped_from_a_small_set_or_bucket_and_crops_vary(train, tmp_path, monkeypatch, trainer):
    folder = write_pictures(tmp_path / "few", 3, [(90, 16), (16, 16), (16, 40)])
    (folder / "notes.docx").write_text("not an image")
    seen = watch_predictions(monkeypatch)

    train(trainer, instance_data_dir=folder, train_batch_size=8, max_train_steps=3, aspect_buckets=True)

    views = [(name, view) for call in seen for name, view in zip(call.batch.names, call.batch.views, strict=True)]
    assert sorted(name for name, _ in views) == sorted([f"picture-{number}.png" for number in range(3)] * 3)
    assert len(set(views)) > 3


@pytest.mark.slow
@each_trainer
def test_nan_is_no_success(train, trainer):
    with pytest.raises(NumericalError):
        train(trainer, learning_rate=1e30, max_train_steps=6)


@each_flow
def test_the_latents_are_those_that_the_stock_pipeline_decodes(models, pictures, trainer):
    model = known_families()[trainer].from_pretrained(models[trainer], Runtime.local(device="cpu"))
    stock, pixels = stock_pipeline(models, trainer), torch.rand(2, 3, 16, 24) * 2 - 1
    frames = pixels.unsqueeze(2) if trainer == "qwen_image" else pixels

    latents = model.encode_pixels(pixels, sample=False)

    # Decoding is held to the stock pipeline with the families, so encoding only has to be its inverse.
    expected = stock.vae.encode(frames).latent_dist.mode().squeeze(2)
    torch.testing.assert_close(model.space.denormalize(latents), expected, rtol=0, atol=1e-5)
    assert model.space.is_sampled == (trainer in ("flux", "qwen_image"))


@pytest.mark.slow
@each_flow
def test_the_shift_is_the_schedulers_a_number_or_that_of_sampling(train, models, monkeypatch, trainer):
    seen, stock = watch_predictions(monkeypatch), stock_pipeline(models, trainer)
    shifts = {"1": 1, "default": None, "2.5": 2.5, "auto": "auto"}
    for name, shift in shifts.items():
        follows = "sampling" if trainer == "flux2_klein" else None
        train(trainer, name, timestep_shift=shift, auto_shift=follows, max_train_steps=1, resolution=32)
    plain, default, numbered, auto = (call.level for call in seen)

    def shifted(factor):
        return factor * plain / (1 + (factor - 1) * plain)

    if trainer != "z_image":
        calls = count_calls(monkeypatch, type(stock.scheduler), "time_shift")
        stop = {"callback_on_step_end": lambda pipe, *_: setattr(pipe, "_interrupt", True) or {}}
        stock(prompt="x", height=32, width=32, num_inference_steps=50, max_sequence_length=64, **stop)
    torch.testing.assert_close(auto, shifted(6 if trainer == "z_image" else math.exp(calls[0][1])))
    torch.testing.assert_close(default, shifted(6 if trainer == "z_image" else 1))
    torch.testing.assert_close(numbered, shifted(2.5))


@pytest.mark.slow_except("flux")
@each_flow
def test_the_adapter_its_checkpoints_and_its_export_have_the_trained_strength(train, models, monkeypatch, trainer):
    seen = watch_predictions(monkeypatch)
    run = {"rank": 16, "learning_rate": 0.05, "train_text_encoder": trainer == "flux" or None, "text_encoder_lr": 0}
    output = train(trainer, lora_alpha=4, export_kohya=True, checkpointing_steps=2, **run)

    trained = {name: layer for name, layer in seen[0].model.denoiser.named_modules() if hasattr(layer, "lora_A")}
    export = output / "kohya/out.safetensors"
    for source in (output, output / "checkpoint-2", export):
        stock = stock_pipeline(models, trainer)
        stock.load_lora_weights(source if source.is_dir() else load_file(source))
        for name, layer in trained.items():
            loaded = stock.transformer.get_submodule(name)
            torch.testing.assert_close(loaded.get_delta_weight(*loaded.lora_A), layer.get_delta_weight("default"))
    assert {layer.scaling["default"] for layer in trained.values()} == {4 / 16}
    assert load_file(export).keys() == trained_weights(output).keys()


def test_kleins_text_layers_can_be_chosen(train, capsys):
    usual = train("flux2_klein", "usual")

    assert_identical(usual, train("flux2_klein", "named", text_encoder_out_layers=[9, 18, 27]))
    assert differ(usual, train("flux2_klein", text_encoder_out_layers=[10, 20, 30]))
    assert "text_encoder_out_layers=(10, 20, 30)" in capsys.readouterr().out
    with pytest.raises(InputError, match="must name 3 layers from 0 to 31"):
        train("flux2_klein", text_encoder_out_layers=[9, 18])


def test_fluxs_guidance_counts_and_t5_reads_a_prompt_once(train, monkeypatch):
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")

    assert differ(train("flux", "usual"), train("flux", guidance_scale=3.5))
    assert "text_encoder_2" not in [call[1] for call in loads]  # it is read block by block, and then from the cache


def test_qwens_captions_may_be_equally_long_and_a_final_prompt_may_stand_alone(train, capsys):
    final = {"final_validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2}
    idle = {"offload": True, "pretrained_tokenizer_4_name_or_path": "x", "guidance_scale": 2}

    output = train("qwen_image", caption_column="text", train_batch_size=1, **final, **idle)

    assert Image.open(output / "samples/step-000002-prompt-0-0.png").size == (16, 16)
    printed = capsys.readouterr().out
    assert all(f"--{flag} has no effect" in printed for flag in idle)
    assert not (train("qwen_image", "skipped", skip_final_inference=True, **SAMPLES) / "samples").exists()


def test_listed_buckets_and_a_bitsandbytes_file_take_effect(train, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    (tmp_path / "bnb.json").write_text(json.dumps({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}))
    seen = watch_predictions(monkeypatch)
    buckets = {"use_aspect_ratio_buckets": True, "aspect_ratio_buckets": "16,24; 32,16", "max_train_steps": 3}

    output = train("z_image", bnb_quantization_config_path=tmp_path / "bnb.json", **buckets)

    assert {view.target for call in seen for view in call.batch.views} == {(24, 16), (16, 32)}
    assert seen[0].model.denoiser.is_loaded_in_4bit
    assert json.loads((output / "options.json").read_text())["quantize_base"] == "nf4"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timestep_shift": "high"}, "--timestep_shift takes a number"),
        ({"timestep_shift": "nan"}, "--timestep_shift takes a number"),
        ({"aspect_ratio_buckets": "16x16"}, "height,width"),
        ({"aspect_ratio_buckets": "18,16"}, "multiples of 4"),
        ({"do_fp8_training": True, "quantize_base": "fp8"}, "Drop it, or the quantizing"),
        ({"bnb_quantization_config_path": "absent.json"}, "cannot read"),
        ({"train_text_encoder": True}, "no text encoder that can be adapted"),
    ],
)
def test_bad_flags(train, changes, message):
    with pytest.raises(InputError, match=message):
        train("z_image", **changes)


@pytest.mark.slow
def test_missing_class_images_are_generated(train, tmp_path):
    prior = {"with_prior_preservation": True, "class_prompt": "a", "num_class_images": 2, "max_train_steps": 1}
    for trainer in FLOW_TRAINERS:
        train(trainer, trainer, class_data_dir=tmp_path / f"class-{trainer}", **prior)
        first, second = (np.array(Image.open(path)) for path in (tmp_path / f"class-{trainer}").iterdir())
        assert first.shape == (16, 16, 3)
        assert (first != second).any()


@pytest.mark.parametrize("predicts", ["epsilon", "v_prediction"])
def test_an_edm_model_is_trained_on_the_clean_latents(train, models, prior, tmp_path, monkeypatch, predicts):
    stock = stock_pipeline(models, "sdxl")
    stock.scheduler = EDMDPMSolverMultistepScheduler(prediction_type=predicts)
    stock.save_pretrained(tmp_path / "edm")
    seen = watch_predictions(monkeypatch)

    output = train("sdxl_dreambooth", pretrained_model_name_or_path=tmp_path / "edm", **prior, **SAMPLES)

    call, scheduler = seen[0], EDMEulerScheduler(prediction_type=predicts)
    sigmas = (4 * call.level).exp().view(-1, 1, 1, 1)
    noisy = call.latents + sigmas * call.batch.noise_like(call.latents)
    torch.testing.assert_close(call.noisy, scheduler.precondition_inputs(noisy, sigmas))
    errors = (scheduler.precondition_outputs(noisy, call.output, sigmas) - call.latents).square()
    assert metrics(output)[1] == pytest.approx(2 * errors.mean().item(), rel=1e-4)
    assert (output / "samples/step-000002.png").exists()


def test_edm_style_training_of_an_ordinary_model_divides_by_sigma_squared(train, monkeypatch):
    seen = watch_predictions(monkeypatch)

    output = train("sdxl_dreambooth", do_edm_style_training=True, prediction_type="v_prediction")

    call = seen[0]
    signal = call.model.scheduler.alphas_cumprod[call.level].view(-1, 1, 1, 1)
    clean = signal.sqrt() * call.noisy - (1 - signal).sqrt() * call.output
    expected = ((clean - call.latents).square() * signal / (1 - signal)).mean()
    assert metrics(output)[1] == pytest.approx(expected.item(), rel=1e-3)


def test_sdxls_kohya_file_loads_in_diffusers_again(train, models):
    output = train("sdxl_dreambooth", output_kohya_format=True, train_text_encoder=True)

    tensors, stock = load_file(output / "pytorch_lora_weights_kohya.safetensors"), stock_pipeline(models, "sdxl")
    assert any(key.startswith("lora_te1_text_model_") for key in tensors)
    stock.load_lora_weights({key: tensor for key, tensor in tensors.items() if key.startswith("lora_unet")})
    loaded = {name.replace(".default_0", ""): item for name, item in stock.unet.named_parameters("unet")}
    for key, tensor in load_file(output / ADAPTER).items():
        assert not key.startswith("unet") or torch.equal(loaded[key], tensor)


@pytest.mark.slow
@each_flow
def test_an_overfitted_adapter_makes_the_stock_pipeline_draw_the_image(train, models, tmp_path, trainer):
    folder = write_pictures(tmp_path / "one", 1, [(4, 4)])
    run = {"instance_data_dir": folder, "resolution": 4, "repeats": 16, "train_batch_size": 16, "max_train_steps": 250}
    run |= {"rank": 16, "lora_alpha": 16, "learning_rate": 1e-2, "lr_scheduler": "linear", "lr_warmup_steps": 10}
    denoiser = (stock := stock_pipeline(models, trainer)).transformer
    layers = [name for name, layer in denoiser.named_modules() if isinstance(layer, torch.nn.Linear)]
    idle = ("1.attn.add_q_proj", "1.attn.to_add_out", "1.txt_mlp")
    layers = [name for name in layers if not any(part in name for part in idle)]
    base = shutil.copytree(models[trainer], tmp_path / "base")
    # A random VAE's posterior is wider than its mean's range, so that there would be no one image to learn.
    last = stock.vae.quant_conv or stock.vae.encoder.conv_out
    last.bias.data[4:] = -20
    last.weight.data[:4] *= 8
    stock.vae.save_pretrained(base / "vae")

    output = train(trainer, pretrained_model_name_or_path=base, lora_layers=",".join(layers), **run)

    model = known_families()[trainer].from_pretrained(base, Runtime.local(device="cpu"))
    pixels = torch.from_numpy(np.array(Image.open(folder / "picture-0.png"))).permute(2, 0, 1)[None]
    expected = np.array(model.vae.decode(model.encode_pixels(pixels, sample=False))[0], float)
    settings = {"height": 4, "width": 4, "num_inference_steps": 10, "max_sequence_length": 64}
    settings |= {"flux2_klein": {"guidance_scale": 1}, "z_image": {"guidance_scale": 0}}.get(trainer, {})

    def error():
        image = stock(prompt="a sks thing", generator=torch.Generator().manual_seed(0), **settings).images[0]
        return np.abs(np.array(image) - expected).mean()

    before = error()
    stock.load_lora_weights(output)
    assert error() < before / 3


def test_too_old_a_diffusers_is_named(train, models, monkeypatch):
    assert models["qwen_image"].exists()
    monkeypatch.setattr("diffusers.__version__", "0.35.2")

    with pytest.raises(InputError, match=r"Qwen-Image needs diffusers 0\.37"):
        train("qwen_image")
