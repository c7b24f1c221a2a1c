"""The manual's commands and code run, with tiny models in place of the published ones."""

import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from diffusers import AutoencoderKL

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.core.errors import InputError
from tests.support.image_models import make_overflow_in_fp16
from tests.support.speech import tiny_parler, write_clips
from tests.support.training import DREAMBOOTH_TRAINERS, ROOT, SCRIPTS, as_flags, train_in_process

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = (line for block in blocks(page, "bash") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True) for line in lines]


def training_commands(page):
    """Yield the trainer, the launcher's words and the script's."""
    trainers = {Path(script).name.removeprefix("train_"): trainer for trainer, script in SCRIPTS.items()}
    for words in commands(page):
        for place, pair in enumerate(itertools.pairwise(words)):
            if pair == ("steadytrain", "train"):
                yield trainers[words[place + 2]], words[:place], words[place + 3 :]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(training_commands(page))], ids=lambda page: page.name)
def test_the_training_commands_run(page, models, pictures, pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pictures, "photos")
    shutil.copytree(pairs, "pairs")
    for name in ("before", "after"):
        shutil.copytree(pictures, name)
    for name in ("edges.png", "house.png"):
        shutil.copy(pairs / "hints/picture-0.png", name)
    for trainer, launcher, arguments in training_commands(page):
        precision = None
        if launcher:
            precision = launch_command_parser().parse_args([*launcher[2:], "steadytrain"]).mixed_precision
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision or "no")

        if trainer == "parler":
            model = tmp_path / "parler" if (tmp_path / "parler").exists() else tiny_parler(tmp_path / "parler")
            small = {"model_name_or_path": model, "train_dataset_name": write_clips(tmp_path / "clips"), "max_steps": 1}
            small |= {"max_length": 24, "asr_model_name_or_path": tmp_path, "clap_model_name_or_path": tmp_path}
            small |= {"compute_noise_level_metric": False}
        else:
            small = {"pretrained_model_name_or_path": models[trainer], "resolution": 16, "max_train_steps": 1}
            small |= {"validation_inference_steps": 1, "num_validation_images": 1}
            small |= {"num_class_images": 1} if trainer in DREAMBOOTH_TRAINERS else {}
        train_in_process(trainer, [*arguments, *as_flags(small), "--report_to=none"])

        if "--output_dir" in arguments:
            assert list((tmp_path / arguments[arguments.index("--output_dir") + 1]).glob("**/*.safetensors"))


@pytest.mark.slow
def test_the_export_and_sample_commands_run(train, tmp_path, monkeypatch):
    best = {"keep_best": True, "eval_steps": 2}
    for output in (
        train(name="my-run", checkpointing_steps=2, **best),
        train("full", "my-unet-run", checkpointing_steps=2),
    ):
        (output / "checkpoint-2").rename(output / "checkpoint-500")
    monkeypatch.chdir(tmp_path)

    for words in commands(ROOT / "docs/export.md") + commands(ROOT / "docs/sampling.md"):
        if words[1] != "train":
            steadytrain_command(words[1:] + ["--steps=1"] * ("sample" in words))

    written = ["my-run/kohya/my-run.safetensors", "style.safetensors", "my-model", "my-other-model", "strengths.png"]
    assert all((tmp_path / name).exists() for name in written)


def test_the_fixes_work_one_by_one_in_a_loop_of_ones_own(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(models["lora"], tmp_path / "model")
    make_overflow_in_fp16(AutoencoderKL.from_pretrained(models["lora"] / "vae")).save_pretrained(model / "vae")
    page = {"model": model, "pixels": torch.rand(2, 3, 16, 16), "text": torch.randn(2, 77, 32)}

    exec(*blocks(ROOT / "docs/own-trainer.md", "python"), page)

    trained = [parameter for parameter in page["unet"].parameters() if parameter.requires_grad]
    saved = [parameter.clone() for parameter in trained]
    assert all(parameter.dtype == torch.float32 and parameter.any() for parameter in trained)
    page["train_step"](page["pixels"], page["text"])
    page["accelerator"].load_state("checkpoint-1")
    torch.testing.assert_close(trained, saved, rtol=0, atol=0)

    (tmp_path / "checkpoint-1" / "unet.safetensors").unlink()
    with pytest.raises(InputError, match="Cannot load the unet"):
        page["accelerator"].load_state("checkpoint-1")
    page["unet"].conv_out.bias.data += torch.inf
    with pytest.raises(FloatingPointError, match=r"unet\.conv_out"):
        page["train_step"](page["pixels"], page["text"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)$", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
