"""What a script adds to the trained weights is saved, resumed and averaged, or is refused by name."""

import pytest
import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import load_file

from steadytrain.api import InputError
from steadytrain.parler import ParlerTTS
from tests.core.edits.conftest import saved_tensors
from tests.support.processes import deepspeed
from tests.support.speech import parler_arguments, tiny_parler, write_clips
from tests.support.training import metrics, run_file

EXTRA = "extra_weights.safetensors"
USES_HEAD = """
 prediction = ...
+prediction = head(prediction)
"""


def lora_edit(edit, before_prepare, optimized=None, rest=USES_HEAD):
    """A head that is in use, and whatever the test does with it."""
    lines = ["head = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4))", *before_prepare]
    lines.append(f"run.prepare(adapters, torch.optim.AdamW({optimized or 'adapters.parameters().values()'}))")
    return edit("-run.prepare(...\n" + "".join(f"+{line}\n" for line in lines) + rest)


@pytest.mark.slow
def test_a_head_and_an_unfrozen_layer_beside_an_adapter(device, edit, run_and_resume, run, models):
    changes = ['adapters.models["head"] = head', 'adapters.models["unet"].conv_norm_out.requires_grad_(True)']
    script = lora_edit(edit, changes)

    output = run_and_resume(script, mixed_precision="bf16")

    StableDiffusionPipeline.from_pretrained(models["lora"]).load_lora_weights(output)
    first, last = load_file(output / "checkpoint-1" / EXTRA), load_file(output / EXTRA)
    assert {"head.0.weight", "head.1.running_mean", "unet.conv_norm_out.weight"} < last.keys()
    assert not [name for name in last if torch.equal(first[name], last[name]) and name != "head.0.bias"]
    continued = run(script, init_lora=output, max_train_steps=0)
    torch.testing.assert_close(saved_tensors(continued), saved_tensors(output))
    with pytest.raises(InputError, match=r"this run does not train: head\.0\.bias"):
        run(edit(""), resume_from_checkpoint=output / "checkpoint-1")


def test_a_layer_that_is_unfrozen_before_the_adapter_is_attached_stays_so(edit, run):
    output = run(
        edit("""
        -model.attach(...
        +model.load_denoiser().conv_in.requires_grad_(True)
        +adapters.attach("unet", model.denoiser, model.lora_layers)
        """)
    )

    assert load_file(output / EXTRA).keys() == {"unet.conv_in.weight", "unet.conv_in.bias"}


def test_a_head_beside_a_whole_unet_is_averaged_with_it(edit, run_and_resume):
    script = edit(
        """
        -run.prepare(...
        +head = weights.models["head"] = torch.nn.Conv2d(4, 4, 1)
        +run.prepare(weights, torch.optim.AdamW(weights.parameters().values()))
         target = ...
        +noisy = head(noisy)
        """,
        "full",
    )

    output = run_and_resume(script, use_ema=True)

    live, averaged = (load_file(output / "checkpoint-3" / name) for name in (EXTRA, "extra_weights_ema.safetensors"))
    torch.testing.assert_close(load_file(output / EXTRA), averaged, rtol=0, atol=0)
    assert not torch.equal(live["head.weight"], averaged["head.weight"])


@pytest.mark.parametrize("use_lora", [False, True])
def test_a_parameter_beside_a_speech_model(edit, tmp_path, use_lora):
    script = edit(
        """
        -run.prepare(...
        +gain = weights.add("gain", torch.nn.Parameter(torch.ones(())))
        +norm = next(item for name, item in model.decoder.named_modules() if name.endswith("layer_norm"))
        +norm.requires_grad_(True)
        +run.prepare(weights)
        -return {"loss"...
        +return output.loss * gain
        """,
        "parler",
    )
    usual = {"model_name_or_path": tiny_parler(tmp_path / "model"), "train_dataset_name": write_clips(tmp_path / "in")}
    usual |= {"max_steps": 2, "save_steps": 1, "use_lora": use_lora, "seed": 1}
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"

    run_file(script, parler_arguments(**usual, output_dir=whole))
    run_file(script, parler_arguments(**usual, output_dir=resumed, resume_from_checkpoint=whole / "checkpoint-1"))

    torch.testing.assert_close(saved_tensors(resumed), saved_tensors(whole), rtol=0, atol=0)
    assert load_file(whole / EXTRA)["gain.weight"] < 1
    assert len(load_file(whole / EXTRA)) == (3 if use_lora else 1)
    ParlerTTS.from_pretrained(whole)


@pytest.mark.parametrize(
    ("changes", "optimized", "message"),
    [
        (
            ['adapters.models["head"] = head'],
            "[p for p in model.denoiser.parameters() if p.requires_grad]",
            r"optimizer lacks head\.0\.weight",
        ),
        ([], "[*adapters.parameters().values(), *head.parameters()]", r"optimizer has parameters of shapes \[4\]"),
        ([], None, r"loss depends on parameters of shapes \[4\]"),
        (['adapters.models["gain"] = head[0].bias'], None, r"weights\.add\('gain'"),
        (['adapters.add("head", head, lr=5)'], None, "another learning rate"),
    ],
    ids=["not in the optimizer", "only there", "nowhere", "a bare parameter", "a rate that is ignored"],
)
def test_what_would_not_be_trained_is_refused_by_name(edit, run, tmp_path, changes, optimized, message):
    with pytest.raises(InputError, match=message):
        run(lora_edit(edit, changes, optimized))
    assert not (tmp_path / "out/metrics.jsonl").exists() or not metrics(tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "rest", "message"),
    [
        (["second = torch.optim.SGD(head.parameters())"], USES_HEAD, "not in the optimizer"),
        (["second = torch.optim.SGD(head.parameters())"], " run.backward(...\n+second.step()", "second optimizer, SGD"),
        (["second = torch.optim.SGD(head.parameters())"], " run.update()\n+second.step()", "second optimizer, SGD"),
        (["head.eval()"], USES_HEAD, "Otherwise freeze it"),
        ([], " run.backward(...\n+next(iter(adapters.parameters().values())).sum().backward()", "calls `backward`"),
    ],
    ids=["second optimizer", "one apart from the loss", "one after the update", "pretrained network", "own backward"],
)
def test_training_beside_the_run_is_refused(edit, run, changes, rest, message):
    with pytest.raises(InputError, match=message):
        run(lora_edit(edit, changes, rest=rest))


def test_an_unused_optimizer_and_one_over_plain_tensors_are_no_fault(edit, run):
    inner = " errors = ...\n+torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"
    assert len(metrics(run(lora_edit(edit, ["earlier = torch.optim.SGD(head.parameters())"], rest=inner)))) == 2


def test_a_module_that_the_loss_does_not_use_is_named(edit, run, capsys):
    run(lora_edit(edit, ['adapters.add("head", head)'], rest=""))

    assert "does not depend on head" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "deepspeed"])
def test_a_head_and_a_key_of_only_some_batches_on_two_ranks(edit, start, flags, run, tmp_path, backend):
    script = edit(
        f"""
         model.attach(adapters)
        +head = adapters.add("head", torch.nn.Conv2d(4, 4, 1), lr=1e-2, ema=True)
         prediction = ...
        +is_odd = batch.draws[0].sample % 2
        +prediction = head(prediction) if is_odd or {backend == "deepspeed"} else prediction
        -return ...
        +return {{"loss": loss, "odd": 1.0}} if is_odd else loss
        """
    )
    job = {"ranks": 2, "environment": deepspeed() if backend == "deepspeed" else {}}
    usual = {"train_batch_size": 1, "max_train_steps": 4, "checkpointing_steps": 2}
    whole = tmp_path / "out"

    start(script, flags(**usual), **job).succeed()
    start(script, flags(name="resumed", resume_from_checkpoint=whole / "checkpoint-2", **usual), **job).succeed()
    alone = run(script, "alone", gradient_accumulation_steps=2, **usual)

    torch.testing.assert_close(saved_tensors(tmp_path / "resumed"), saved_tensors(whole), rtol=0, atol=0)
    torch.testing.assert_close(saved_tensors(whole), saved_tensors(alone), rtol=0, atol=1e-4)
    assert set(metrics(whole, "odd").values()) == {1.0}
