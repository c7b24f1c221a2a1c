"""Runs confirm what reading suspects, and that the fixes cure it."""

import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from tests.check.source.conftest import CLIPPING, HALF, HOOKS, TRAINER, between, edited, fixed, verdicts

NO_UPCAST = edited(between('    if args.mixed_precision == "fp16"', "\n    def save"), "")
SECOND_ADAPTER = """
import torch
from accelerate import Accelerator
from diffusers import DiffusionPipeline, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict

def save(models, weights, folder):
    weights.clear()
    StableDiffusionPipeline.save_lora_weights(folder, convert_state_dict_to_diffusers(get_peft_model_state_dict(unet)))

def load(models, folder):
    model = models.pop()
    tensors, alphas = StableDiffusionPipeline.lora_state_dict(folder, weight_name="pytorch_lora_weights.safetensors")
    StableDiffusionPipeline.load_lora_into_unet(tensors, alphas, unet=model)

accelerator = Accelerator()
accelerator.register_save_state_pre_hook(save)
accelerator.register_load_state_pre_hook(load)
unet = UNet2DConditionModel.from_pretrained("BASE", subfolder="unet")
unet.requires_grad_(False)
unet.add_adapter(LoraConfig(target_modules=["to_q"]))
optimizer = torch.optim.SGD(p for p in unet.parameters() if p.requires_grad)
unet, optimizer = accelerator.prepare(unet, optimizer)
while True:
    accelerator.backward(sum(p.sum() for p in unet.parameters() if p.requires_grad))
    optimizer.step()
    optimizer.zero_grad()
    pipeline = DiffusionPipeline.from_pretrained("BASE", unet=unet)
    pipeline = pipeline.to(accelerator.device, dtype=torch.bfloat16)
    assert pipeline.vae.dtype == torch.bfloat16
"""


@pytest.fixture
def kinds_in_a_run(check, tmp_path):
    def run(text, precision):
        (tmp_path / "train.py").write_text(text)
        report = check(tmp_path / "train.py", mixed_precision=precision, steps=3)
        assert report.error is None
        return {finding.kind for finding in report.findings} & {HALF, CLIPPING, HOOKS}

    return run


@pytest.fixture
def train(monkeypatch, tmp_path, capsys):
    """Run a trainer's text here, and return the samples that it saw."""

    def run(text, flags):
        monkeypatch.setattr(sys, "argv", ["train.py", *flags.split()])
        try:
            exec(text, {"__name__": "__main__"})
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("sample")]

    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        yield run


@pytest.mark.parametrize(
    ("text", "precision"),
    [(TRAINER, "fp16"), pytest.param(NO_UPCAST, "bf16", marks=pytest.mark.slow)],
    ids=["guard", "no upcast"],
)
def test_a_run_finds_the_same_faults_and_none_after_the_fix(kinds_in_a_run, text, precision):
    assert kinds_in_a_run(text, precision) == {HALF, CLIPPING, HOOKS} <= set(verdicts(text))
    assert not kinds_in_a_run(fixed(text), precision)


@pytest.mark.slow
def test_a_second_adapter_and_a_cast_in_validation(kinds_in_a_run, models):
    text = SECOND_ADAPTER.replace("BASE", str(models["lora"]))

    assert kinds_in_a_run(text, "bf16") == set(verdicts(text)) == {HALF, HOOKS}
    assert not kinds_in_a_run(fixed(text), "bf16")


def test_a_failed_save_costs_the_only_checkpoint_until_the_fix(train, monkeypatch):
    def save_until_full(accelerator, folder):
        if folder.endswith("-4"):
            raise OSError("The disk is full.")
        Path(folder).mkdir()

    monkeypatch.setattr(Accelerator, "save_state", save_until_full)
    for text, left in [(TRAINER, []), (fixed(TRAINER), ["checkpoint-2"])]:
        with pytest.raises(OSError, match="full"):
            train(text, "--keep 1")
        assert [path.name for path in Path("out").iterdir()] == left


def test_the_fix_keeps_the_same_checkpoints_even_after_going_back(train):
    for name, text in {"before": TRAINER, "after": fixed(TRAINER)}.items():
        train(text, f"--output_dir {name} --steps 8")
        train(text, f"--output_dir {name} --steps 4 --resume 2 --keep 2")
        assert sorted(path.name for path in Path(name).iterdir()) == ["checkpoint-4", "checkpoint-8"]


def test_a_checkpoint_from_before_the_fix_resumes(train):
    text = edited("right = Tower()", "right = torch.nn.Sequential(Tower())")
    train(text, "--mixed_precision bf16 --steps 2")

    assert len(train(fixed(text), "--mixed_precision bf16 --steps 4 --resume 2")) == 2


def test_a_resume_repeats_samples_until_the_advice_is_followed(train):
    advised = edited(
        *("shuffle=True", "shuffle=True, generator=order"),
        *("    loader = torch", "    order = torch.Generator()\n    loader = torch"),
        "for batch in loader:",
        "order.manual_seed(epoch)\n        for batch in accelerator.skip_first_batches(loader, step - epoch * 6):",
    )
    for text, is_sound in [(TRAINER, False), (advised, True)]:
        unbroken = train(text, "--steps 14")
        resumed = unbroken[:8] + train(text, "--steps 14 --resume 8")
        assert (resumed == unbroken, len(set(resumed)) == 14) == (is_sound, is_sound)
