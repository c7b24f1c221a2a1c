"""An upload is private, replaces only what it may, and has a card whose code runs. The Hub is a stand-in."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import save_file

from steadytrain.api import RunOptions, parse_options
from steadytrain.core.checkpoints.format import read_manifest
from steadytrain.core.errors import InputError
from steadytrain.core.uploads import Upload
from steadytrain.diffusion.validation import image_seed
from tests.core.test_same_run import replace_pictures
from tests.support.image_models import write_pictures
from tests.support.original_layout import flow_tensors, original_tensors
from tests.support.training import ADAPTER, ROOT, script_module

OLD_CHECKPOINT = ROOT / "tests/data/format-1/lora/checkpoint-2"


@pytest.fixture
def upload(hub, tmp_path):
    """Check and upload as a run does whose result is this text, in `place`/out."""

    def send(result, place="first", continued=None, **settings):
        (folder := tmp_path / place / "out").mkdir(parents=True, exist_ok=True)
        uploading = Upload(RunOptions(output_dir=str(folder), push_to_hub=True, **settings), continued)
        uploading.check()
        (folder / "weights").write_text(result)
        uploading.send(["weights"], lambda: f"The card of {result}")
        return hub.revisions["me/out", "main"]

    return send


@pytest.mark.parametrize(("said", "is_private"), [({}, True), ({"hub_private_repo": False}, False)])
def test_a_new_repository_is_private_unless_the_user_says_otherwise(upload, hub, said, is_private):
    assert upload("a", **said)["weights"] == b"a"
    assert ("me/out" in hub.private) == is_private


@pytest.mark.parametrize(("value", "meant"), [(None, None), (True, True), (False, False)])
def test_the_flag_in_a_config_of_parler_tts_is_read(tmp_path, value, meant):
    config = {"model_name_or_path": "a/b", "train_dataset_name": "c/d", "output_dir": "out", "hub_private_repo": value}
    (tmp_path / "run.json").write_text(json.dumps(config))

    assert parse_options(script_module("parler").Options, [str(tmp_path / "run.json")]).hub_private_repo is meant


@pytest.mark.parametrize("named", [None, "me/out"])
def test_a_public_repository_takes_nothing_unasked(upload, hub, named):
    hub.revisions["me/out", "main"] = {}

    with pytest.raises(InputError, match=r"^--push_to_hub: me/out is public.*--hub_private_repo false"):
        upload("a", hub_model_id=named)
    assert not hub.uploads
    assert upload("a", hub_model_id=named, hub_private_repo=False)["weights"] == b"a"


def test_the_empty_repository_that_an_older_run_made_public_becomes_private(upload, hub):
    hub.revisions["me/out", "main"] = {".gitattributes": b""}
    (older := read_manifest(OLD_CHECKPOINT)).options["push_to_hub"] = True

    assert upload("a", continued=older)["weights"] == b"a"
    assert "me/out" in hub.private


def test_another_runs_upload_is_replaced_only_by_name(upload):
    upload("a")

    with pytest.raises(InputError, match=r"^--push_to_hub: me/out already holds.*--hub_model_id me/out to replace"):
        upload("b", "second")
    assert upload("b", "second", hub_model_id="me/out")["weights"] == b"b"
    with pytest.raises(InputError, match="already holds"):
        upload("more of a", continued=read_manifest(OLD_CHECKPOINT))


def test_the_destination_is_checked_again_after_training(upload, hub, tmp_path):
    slower = Upload(RunOptions(output_dir=str(tmp_path / "out"), push_to_hub=True), None)
    slower.check()
    (tmp_path / "out").mkdir()
    files = upload("a").copy()

    with pytest.raises(InputError, match=r"the result is safe.*already holds"):
        slower.send([], lambda: "A card")
    assert hub.revisions["me/out", "main"] == files


@pytest.mark.slow
def test_an_extended_run_replaces_its_own_upload_and_a_new_run_in_its_folder_does_not(train, hub, tmp_path):
    train(push_to_hub=True, max_train_steps=1, export_kohya=True)
    longer = (train(push_to_hub=True, resume_from_checkpoint="latest") / ADAPTER).read_bytes()
    assert hub.uploads["me/out"][ADAPTER] == longer
    assert [name for name in hub.revisions["me/out", "main"] if name.endswith(".safetensors")] == [ADAPTER]

    with pytest.raises(InputError, match=r"^--push_to_hub: me/out already holds"):
        train(push_to_hub=True, seed=2)
    assert (tmp_path / "out" / ADAPTER).read_bytes() == longer
    train(seed=2, max_train_steps=1)
    with pytest.raises(InputError, match=r"^--push_to_hub: me/out already holds"):
        train(push_to_hub=True, seed=2, resume_from_checkpoint="latest")


def test_a_run_that_is_carried_to_other_data_is_refused_its_predecessors_upload_before_it_trains(train, hub, tmp_path):
    train(push_to_hub=True, max_train_steps=1)
    replace_pictures(other := write_pictures(tmp_path / "other", 2))

    with pytest.raises(InputError, match=r"^--push_to_hub: me/out already holds"):
        train(push_to_hub=True, resume_from_checkpoint="last-state-1", train_data_dir=other)


def test_our_card_is_renewed_and_the_users_words_are_kept_at_both_ends(upload, tmp_path):
    readme, named = tmp_path / "first/out/README.md", {"hub_model_id": "me/out"}
    upload("a")
    assert upload("b", **named)["README.md"] == readme.read_bytes()
    assert readme.read_text().startswith("The card of b")

    for notes in (readme.read_bytes() + b"A note.", b"A note. " + readme.read_bytes(), b"\xff\xfeA\x00"):
        readme.write_bytes(notes)
        files = upload("c", **named)
        assert readme.read_bytes() == notes
        assert files["README.md"].startswith(b"The card of c")

    files["README.md"] += b"Written on the Hub."
    assert upload("d", **named)["README.md"].endswith(b"Written on the Hub.")


def test_no_local_path_goes_up_with_the_configs_of_the_base_model(train, hub, models, tmp_path):
    base = shutil.copytree(models["full"], tmp_path / "base")
    for name in ("vae/config.json", "text_encoder/config.json", "tokenizer/tokenizer_config.json"):
        noted = {"_name_or_path": str(tmp_path / "x"), "tokenizer_file": "C:\\Users\\alice\\tokenizer.json"}
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | noted))

    train("full", pretrained_model_name_or_path=base, push_to_hub=True, max_train_steps=1)

    private = (str(tmp_path.parent).encode(), b"alice")
    assert not [name for name, data in hub.uploads["me/out"].items() if any(word in data for word in private)]


def run_the_card(hub, monkeypatch, folder):
    """Run its code in this folder, with the seed of the first sample. Return the code's variables."""
    code = re.search(r"```python\n(.*?)\n```", ModelCard(hub.uploads["me/out"]["README.md"].decode()).text, re.S)[1]
    monkeypatch.chdir(folder)
    generator = torch.Generator().manual_seed(image_seed(1, "sample", 0))
    exec(code.replace(").images[0]", ", generator=generator).images[0]"), names := {"generator": generator})
    return names


def assert_drawn_as_sampled(folder, output):
    drawn, sample = (Image.open(path) for path in (folder / "image.png", *output.glob("samples/*-prompt-0-0.png")))
    assert np.abs(np.array(drawn, int) - np.array(sample)).max() <= 1


SAMPLED = {"validation_prompt": "a sks thing", "num_validation_images": 1, "validation_inference_steps": 2}
SAMPLED |= {"push_to_hub": True, "max_train_steps": 1, "learning_rate": 0.01, "lr_warmup_steps": 0}
V_PREDICTION = {"prediction_type": "v_prediction"}
CARD_RUNS = {
    "lora": {"clip_skip": 2, "zero_terminal_snr": True, "revision": "v2", "export_kohya": True, **V_PREDICTION},
    "full": {"clip_skip": 2, **V_PREDICTION},
    "sdxl": {"pretrained_vae_model_name_or_path": "someone/vae", "validation_guidance_scale": 2, **V_PREDICTION},
    "sd3": {"max_sequence_length": 9},
    "flux": {"guidance_scale": 3.5},  # as the samples are drawn
    "flux2_klein": {"text_encoder_out_layers": [1, 2, 3]},
    "qwen_image": {},
    "z_image": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", CARD_RUNS)
def test_the_cards_code_draws_the_runs_sample(train, hub, models, tmp_path, monkeypatch, trainer):
    hub.host("someone/model", models[trainer], CARD_RUNS[trainer].get("revision", "main"))
    if trainer == "sdxl":
        config = json.loads((shutil.copytree(models["sdxl"] / "vae", tmp_path / "vae") / "config.json").read_text())
        (tmp_path / "vae/config.json").write_text(json.dumps(config | {"scaling_factor": 0.7}))
        hub.host("someone/vae", tmp_path / "vae")
    output = train(trainer, pretrained_model_name_or_path="someone/model", **SAMPLED, **CARD_RUNS[trainer])

    run_the_card(hub, monkeypatch, tmp_path)

    assert_drawn_as_sampled(tmp_path, output)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "flux2_klein"])
def test_the_card_loads_a_single_file_as_the_run_did(train, hub, models, tmp_path, monkeypatch, trainer):
    hub.host("someone/model", models[trainer])
    pipeline = DiffusionPipeline.from_pretrained(models[trainer])
    if trainer == "lora":
        tensors, run = original_tensors(pipeline) | {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}, {}
    else:
        tensors, run = flow_tensors(pipeline.transformer), CARD_RUNS[trainer]
    save_file({name: 0.9 * tensor for name, tensor in tensors.items()}, file := tmp_path / "mine.safetensors")
    output = train(trainer, pretrained_model_name_or_path=file, single_file_config="someone/model", **SAMPLED, **run)

    run_the_card(hub, monkeypatch, tmp_path)

    assert_drawn_as_sampled(tmp_path, output)


def test_the_card_gives_the_guidance_of_the_training(train, hub):
    train("flux", push_to_hub=True, max_train_steps=1, guidance_scale=1.5)

    assert b", guidance_scale=1.5" in hub.uploads["me/out"]["README.md"]
    assert b"guidance of the training" in hub.uploads["me/out"]["README.md"]


def test_the_card_of_a_controlnet_runs_beside_a_local_base(train, hub, models, tmp_path, monkeypatch):
    train("controlnet", push_to_hub=True, max_train_steps=1, validation_inference_steps=1)
    (tmp_path / models["controlnet"].name).symlink_to(models["controlnet"])

    names = run_the_card(hub, monkeypatch, tmp_path)

    assert names["image"].size == (16, 16)
    assert not [name for name, data in hub.uploads["me/out"].items() if str(tmp_path.parent).encode() in data]
