"""Folders as kohya's and OneTrainer's users keep them: counts in their names, tags, long captions and masks."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

from steadytrain.api.images import ZImage
from steadytrain.core.data.sampler import StepPlan
from steadytrain.core.errors import InputError
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.encoders.latents import CachedVAE
from steadytrain.diffusion.trainers.caption_limit import caption_limit
from tests.support.image_data import epoch, opened, write_folder
from tests.support.training import (
    DREAMBOOTH_TRAINERS,
    FLOW_TRAINERS,
    assert_identical,
    metrics,
    run_file,
    script_path,
)
from tests.support.watching import count_calls, watch_passes

OTHER_TRAINERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("full", "sdxl", *DREAMBOOTH_TRAINERS)]


@pytest.fixture
def folder(tmp_path):
    return lambda captions, root="data": write_folder(tmp_path / root, captions)


def data_flag(trainer, root):
    is_dreambooth = trainer in DREAMBOOTH_TRAINERS
    return {"instance_data_dir": root, "caption_column": "text"} if is_dreambooth else {"train_data_dir": root}


def test_folder_names_give_counts_and_missing_captions(folder, capsys):
    root = folder(
        {"img/3_ohwx man/a.png": "own", "img/3_ohwx man/2023_trip/b.png": None, "img/2_red_hat/c.png": ""}
        | {"img/0_off/d.png": "off", "loose.png": "loose", "bare.png": None, "reg/1_man/e.png": "a man"}
    )

    assert epoch(opened(root, folder_repeats=True, skip_bad_samples=True).training) == {
        ("img/3_ohwx man/a.png", "own"): 3,
        ("img/3_ohwx man/2023_trip/b.png", "ohwx man"): 3,
        ("img/2_red_hat/c.png", "red_hat"): 2,
        ("loose.png", "loose"): 1,
    }
    report = capsys.readouterr().out
    for line in ("img/3_ohwx man/ counts 3 times", "0 times (1): img/0_off/", "--class_data_dir (1): reg/", "bare.png"):
        assert line in report
    assert "empty captions" not in report


def test_without_the_flag_each_image_counts_once_and_the_flag_is_named(folder, capsys):
    assert set(epoch(opened(folder({"10_a/a.png": "a", "Reg/b.png": "b"})).training).items()) == {
        (("10_a/a.png", "a"), 1)
    }
    assert "--folder_repeats" in capsys.readouterr().out
    with pytest.raises(InputError, match="--folder_repeats"):
        opened(folder({"10_a/a.png": None}, "bare"))


def test_the_folder_that_is_given_has_a_name_too(folder, capsys):
    assert epoch(opened(folder({"a.png": None}, "4_cat"), folder_repeats=True).training) == {("a.png", "cat"): 4}
    assert len(opened(folder({"1_man/a.png": "a"}, "reg")).training) == 1
    assert "named as for regularisation images" in capsys.readouterr().out
    with pytest.raises(InputError, match="nothing is left"):
        opened(folder({"0_a/a.png": "a"}), folder_repeats=True)


def test_repeats_stay_on_one_side_of_the_split_and_in_their_bucket(folder):
    root = folder({f"{2 + number % 3}_x/{number}.png": None for number in range(12)})
    data = opened(root, [(16, 24), (24, 16)], folder_repeats=True, eval_fraction=0.3)

    trained, held = epoch(data.training), epoch(data.evaluation)
    assert not trained.keys() & held.keys()
    assert len(trained) + len(held) == 12
    assert all(count == int(name[0]) for (name, _), count in trained.items())
    assert len(set(held.values())) == 1
    order = StepPlan(data.training, 1, 2).order(0).tolist()
    shapes = [data.training.shape(sample) for sample in order]
    assert shapes == [Image.open(root / data.training.name(sample)).size for sample in order]
    assert sum(one != other for one, other in zip(shapes[::2], shapes[1::2], strict=False)) <= 1


@pytest.mark.parametrize(
    ("settings", "front", "moving"),
    [
        ({}, "", "abcd"),
        ({"keep_tokens": 2}, "a, b, ", "cd"),
        ({"caption_prefix": "sks"}, "sks ", "abcd"),
        ({"caption_prefix": "sks,", "keep_tokens": 2}, "sks, a, ", "bcd"),
    ],
)
def test_tags_are_shuffled_behind_what_is_kept(folder, settings, front, moving):
    data = opened(folder({"a.png": "a, b,c ,d,"}), shuffle_caption=True, eval_steps=1, **settings)
    draws = [Draw(0, seed) for seed in range(40)]

    captions = data.training.batch(draws).captions

    assert captions == data.training.captions_of(draws)
    assert all(caption.startswith(front) for caption in captions)
    orders = {caption.removeprefix(front).replace(", ", "") for caption in captions}
    assert {"".join(sorted(order)) for order in orders} == {moving}
    assert {order[0] for order in orders} == set(moving)
    assert set(data.evaluation.batch(draws).captions) == {f"{settings.get('caption_prefix', '')} a, b,c ,d,".strip()}


def test_class_images_get_no_trigger_word_and_no_repeats(train, folder, monkeypatch):
    root = folder({"img/2_dog/a.png": None, "reg/9_dog/b.png": None, "reg/9_dog/b-masklabel.png": None})
    seen = count_calls(monkeypatch, CachedVAE, "encode")
    run = {"with_prior_preservation": True, "class_data_dir": root / "reg", "class_prompt": "a", "num_class_images": 1}

    train("sd3", instance_data_dir=root, folder_repeats=True, caption_prefix="sks", max_train_steps=1, **run)

    assert seen[0][1].captions == ["sks dog", "sks dog", "a", "a"]


@pytest.mark.parametrize(
    ("trainer", "settings", "line"),
    [
        ("lora", {}, "cut at 75 tokens (--max_token_length 225 reads 225) (2): b.png, c.png\n"),
        ("lora", {"caption_prefix": "x"}, "(3): a.png, b.png, c.png\n"),
        ("lora", {"max_token_length": 225}, "cut at 225 tokens (1): c.png\n"),
        ("sd3", {"max_sequence_length": 200}, "cut at 199 tokens (a higher --max_sequence_length reads more) (1): c"),
    ],
)
def test_the_report_counts_cut_captions(train, folder, capsys, trainer, settings, line):
    root = folder({"a.png": "a " * 75, "b.png": "a " * 76, "c.png": "a " * 226})
    train(trainer, dry_run=True, **data_flag(trainer, root), **settings)
    assert line in capsys.readouterr().out


def test_the_limit_leaves_room_for_a_chat_template(models):
    model = ZImage.from_pretrained(models["z_image"], max_sequence_length=64)
    encoder, limit = model.encoders["text_encoder"], caption_limit(model)
    whole = encoder.tokenizer(encoder._chat("a cat")).input_ids

    assert limit.tokens - limit.count_tokens(["a cat"])[0] == 64 - len(whole)


def test_masks_are_never_training_images(folder, capsys):
    root = folder({"a.png": "a", "a-MaskLabel.PNG": "mask", "t/b.png": None, "t/b-masklabel.png": None})
    rows = [{"file_name": name, "text": "b"} for name in ("b.png", "b-masklabel.png")]
    (root / "t/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))

    assert [name for name, _ in epoch(opened(root).training)] == ["a.png", "t/b.png"]
    assert "which --masked_loss applies (2)" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["alpha", "turned alpha", "label", "larger label"])
def test_a_mask_follows_the_crop_and_the_flip(folder, kind):
    root = folder({"a.png": "a"})
    image = Image.open(root / "a.png")
    red = image.getchannel("R")
    if kind.endswith("alpha"):
        image.putalpha(red)
        exif = Image.Exif()
        exif[274] = 6 if kind.startswith("turned") else 1
        image.save(root / "a.png", exif=exif)
    else:
        red.resize([side * (1 + 2 * (kind != "label")) for side in red.size], 0).save(root / "a-masklabel.png")
    data = opened(root, masked_loss=True, random_flip=True, image_interpolation_mode="nearest")

    batch = data.training.batch([Draw(0, seed) for seed in range(12)])

    assert len(set(batch.views)) > 4
    assert {view.flipped for view in batch.views} == {False, True}
    assert torch.equal(batch.masks, batch.pixels[:, :1])  # which the mask has not faded


def test_the_loss_is_weighted_by_the_mask_and_the_cache_keeps_colours_apart(train, folder, monkeypatch, capsys):
    root = folder({"a.png": "a", "b.png": "b"})
    alpha = np.repeat([[0] * 9 + [128] * 4 + [255] * 11], 16, axis=0).astype(np.uint8)
    Image.fromarray(np.dstack([np.array(Image.open(root / "a.png")), alpha])).save(root / "a.png")
    passes, run = watch_passes(monkeypatch), {"train_data_dir": root, "center_crop": True, "max_train_steps": 1}

    train(name="plain", **run)
    output = train(masked_loss=True, **run)

    plain, seen = passes
    row = seen.batch.names.index("a.png")
    weights = torch.ones(2, 1, 16, 16)
    weights[row] = torch.from_numpy(alpha[:, 4:20]) / 255
    errors = (seen.output - seen.batch.noise_like(seen.latents)).square()
    assert metrics(output)[1] == pytest.approx((errors * avg_pool2d(weights, 2)).mean().item())
    assert not torch.allclose(plain.latents[row], seen.latents[row])
    assert "all of the image counts (1): b.png" in capsys.readouterr().out


@pytest.mark.parametrize("trainer", ["lora", *OTHER_TRAINERS])
def test_all_of_it_resumes_exactly(train, folder, trainer):
    root = folder({"3_x/a.png": "a, b, c, d", "2_y/b.png": None})
    Image.linear_gradient("L").resize((48, 32)).save(root / "3_x/a-masklabel.png")
    run = {"folder_repeats": True, "shuffle_caption": True, "keep_tokens": 1, "caption_prefix": "sks"}
    run |= data_flag(trainer, root) | {"random_flip": True, "max_train_steps": 3}

    whole = train(trainer, "whole", checkpointing_steps=1, masked_loss=True, **run)

    resumed = train(trainer, resume_from_checkpoint=whole / "checkpoint-1", masked_loss=True, **run)
    assert_identical(whole, resumed)
    assert list(metrics(whole, "epoch").values()) == [0.4, 0.8, 1]
    if trainer in FLOW_TRAINERS[:1]:
        assert sum(metrics(whole).values()) < sum(metrics(train(trainer, "unmasked", **run)).values())


def test_a_mask_that_cannot_act_is_refused(train, flags, folder, tmp_path):
    root = folder({"a.png": "a"})
    with pytest.raises(InputError, match=r"no image in .* has a mask"):
        train(train_data_dir=root, masked_loss=True)
    Image.new("L", (16, 16)).save(root / "a-masklabel.png")
    with pytest.raises(InputError, match=r"broken or missing: a\.png"):
        train(train_data_dir=root, masked_loss=True)
    Image.new("L", (24, 16)).save(root / "a-masklabel.png")
    with pytest.raises(InputError, match="not all black"):
        train(train_data_dir=root, masked_loss=True)
    Image.new("L", (24, 16), 9).save(root / "a-masklabel.png")
    (script := tmp_path / "unmasked.py").write_text(script_path("lora").read_text().replace(", batch.masks)", ")"))
    with pytest.raises(InputError, match="this script's loss uses no mask"):
        run_file(script, flags(train_data_dir=root, masked_loss=True))
