"""Downloads, uploads and trackers, against a stand-in Hub and the real offline libraries."""

import datasets
import pytest
from accelerate.tracking import TensorBoardTracker, WandBTracker
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steadytrain.core.errors import InputError
from tests.support.image_models import sd_pipeline
from tests.support.training import (
    ADAPTER,
    accelerate_launch,
    assert_identical,
    metrics,
    run_command,
    script_path,
)
from tests.support.watching import watch_passes

TOKEN = "hf_a_secret_for_the_tests"
SAMPLES = {"num_validation_images": 1, "validation_inference_steps": 1}


def test_a_model_on_the_hub_is_read_at_its_revision_and_then_offline(train, hub, models, tmp_path, monkeypatch):
    sd_pipeline(seed=3).save_pretrained(tmp_path / "other")
    hub.host("someone/model", tmp_path / "other")
    hub.host("someone/model", models["lora"], "v2")
    run = {"pretrained_model_name_or_path": "someone/model", "cache_dir": tmp_path / "cache"}

    assert_identical(train(revision="v2", **run), train(name="local"))
    assert (tmp_path / "cache" / "models--someone--model").is_dir()
    with pytest.raises(InputError, match="cannot be fetched from the Hub"):
        train(revision="v3", **run)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_identical(train(revision="v2", **run), tmp_path / "local")


def test_a_data_set_on_the_hub_is_read_in_the_chosen_configuration(train, hub, pictures, tmp_path):
    rows = {
        "image": [{"bytes": (pictures / f"picture-{number}.png").read_bytes(), "path": None} for number in range(5)],
        "text": [f"picture number {number}" for number in range(5)],
    }
    whole = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    whole.to_parquet(tmp_path / "set" / "all.parquet")
    whole.select([0]).to_parquet(tmp_path / "set" / "one.parquet")
    configs = [f"- config_name: {name}\n  data_files: {name}.parquet\n" for name in ("one", "all")]
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs:\n{''.join(configs)}---\n")
    hub.host("someone/pictures", tmp_path / "set")

    output = train(
        train_data_dir=None, dataset_name="someone/pictures", dataset_config_name="all", cache_dir=tmp_path / "cache"
    )

    assert_identical(output, train(name="folder"))


@pytest.mark.parametrize("trainer", ["lora", "full", "sdxl", "sd3"])
def test_the_upload_has_the_result_and_a_card_but_no_checkpoint(train, hub, tmp_path, trainer):
    output = train(trainer, push_to_hub=True, hub_token=TOKEN, checkpointing_steps=1)

    files = hub.uploads["me/out"]
    weights = "unet/diffusion_pytorch_model.safetensors" if trainer == "full" else ADAPTER
    assert files[weights] == (output / weights).read_bytes()
    assert not [name for name in files if "checkpoint" in name or "optimizer" in name]
    assert ModelCard(files["README.md"].decode()).data.library_name == "diffusers"
    assert not [name for name, content in files.items() if str(tmp_path.parent).encode() in content]
    assert hub.tokens == {TOKEN}


def test_a_prompt_stays_text_in_the_card(train, hub):
    prompt = 'a "dog": #1\n---\n``` <script>alert(1)</script> {{ x }}'
    train("sd3", push_to_hub=True, hub_model_id="team/dog", instance_prompt=prompt, validation_prompt=prompt, **SAMPLES)

    files = hub.uploads["team/dog"]
    card = ModelCard(files["README.md"].decode())
    assert card.data.instance_prompt == card.data.widget[0]["text"] == prompt
    assert card.data.widget[0]["output"]["url"] in files
    assert f"````text\n{prompt}\n````" in card.text


def test_a_refused_token_is_found_before_training(train, hub, tmp_path):
    hub.refuse = "/repos/create"

    with pytest.raises(InputError, match="--push_to_hub"):
        train(push_to_hub=True)
    assert not (tmp_path / "out" / "metrics.jsonl").exists()


def test_a_failed_upload_loses_nothing_and_can_be_repeated(train, hub, tmp_path, monkeypatch):
    hub.refuse = "/commit/"
    with pytest.raises(InputError, match="the result is safe"):
        train(push_to_hub=True)
    adapter = (tmp_path / "out" / ADAPTER).read_bytes()
    hub.refuse, passes = None, watch_passes(monkeypatch)

    train(push_to_hub=True, resume_from_checkpoint="latest")

    assert hub.uploads["me/out"][ADAPTER] == adapter
    assert passes == []


def test_tensorboard_gets_losses_and_images(train):
    output = train(report_to="tensorboard", logging_dir="boards", validation_prompt="x", eval_steps=2, **SAMPLES)

    events = EventAccumulator(str(output / "boards" / "text2image-fine-tune")).Reload()
    for tag, column in (("train_loss", "loss"), ("eval_loss", "eval_loss")):
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(metrics(output, column))
    assert events.Tags()["images"] == ["test"]


def test_a_tracker_that_fails_does_not_cost_the_run(train, monkeypatch, capsys):
    monkeypatch.setattr(TensorBoardTracker, "log", lambda *arguments, **named: 1 / 0)

    assert list(metrics(train(report_to="tensorboard"))) == [1, 2]
    assert capsys.readouterr().err.count("tensorboard failed") == 1


@pytest.mark.slow
def test_wandb_gets_the_run_and_nothing_gets_the_token(flags, hub, tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run = flags(
        report_to="wandb,tensorboard", push_to_hub=True, checkpointing_steps=1, validation_prompt="a cat", **SAMPLES
    )

    done = run_command([*accelerate_launch(), script_path("lora"), *run, "--hub_token", TOKEN], cwd=tmp_path)

    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"train_loss", b"learning_rate", b"a cat"))
    assert record.name == f"run-{(tmp_path / 'out' / 'wandb-id.txt').read_text()}.wandb"
    assert list(record.parent.rglob("test_*.png"))
    assert hub.tokens == {TOKEN}
    assert TOKEN not in done.stdout
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_resume_continues_the_wandb_run(train, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(WandBTracker, "start", lambda tracker: started.append(tracker.init_kwargs) or 1 / 0)
    run = {"report_to": "wandb", "checkpointing_steps": 2}

    train(**run)
    train(max_train_steps=3, resume_from_checkpoint="latest", **run)
    train(name="branch", max_train_steps=3, resume_from_checkpoint=tmp_path / "out" / "checkpoint-2", **run)
    train(**run)

    first, resumed, branch, afresh = started
    assert resumed == first | {"resume": "allow"}
    assert len({first["id"], branch["id"], afresh["id"]}) == 3


GUIDE_COMMANDS = {
    "lora": """--dataloader_num_workers=8 --center_crop --random_flip --train_batch_size=1 --max_train_steps=2
        --gradient_accumulation_steps=4 --learning_rate=1e-04 --max_grad_norm=1 --lr_scheduler=cosine
        --lr_warmup_steps=0 --output_dir=guide --push_to_hub --hub_model_id=guide --report_to=wandb
        --checkpointing_steps=500 --validation_prompt=eyes --seed=1337""",
    "full": """--use_ema --center_crop --random_flip --train_batch_size=1 --gradient_accumulation_steps=4
        --gradient_checkpointing --max_train_steps=2 --learning_rate=1e-05 --max_grad_norm=1
        --enable_xformers_memory_efficient_attention --lr_scheduler=constant --lr_warmup_steps=0 --output_dir=guide
        --push_to_hub""",
    "sdxl": """--pretrained_vae_model_name_or_path=someone/vae --caption_column=text --random_flip --train_batch_size=1
        --num_train_epochs=2 --checkpointing_steps=500 --learning_rate=1e-04 --lr_scheduler=constant
        --lr_warmup_steps=0 --mixed_precision=fp16 --seed=42 --output_dir=guide --validation_prompt=dragon
        --report_to=wandb --push_to_hub""",
}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", GUIDE_COMMANDS)
def test_the_command_lines_of_diffusers_guides_run(device, hub, models, pictures, tmp_path, trainer):
    hub.host("someone/model", models[trainer])
    hub.host("someone/vae", models["sdxl"] / "vae")
    changed = ["--pretrained_model_name_or_path=someone/model", f"--dataset_name={pictures}", "--resolution=16"]
    launch = accelerate_launch() if trainer == "sdxl" else accelerate_launch("--mixed_precision=fp16")

    done = run_command([*launch, script_path(trainer), *changed, *GUIDE_COMMANDS[trainer].split()], cwd=tmp_path)

    assert "failed" not in done.stdout
    assert ModelCard(hub.uploads["me/guide"]["README.md"].decode()).data.base_model == "someone/model"
