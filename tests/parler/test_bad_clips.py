"""Clips that cannot be right are left out, doubtful ones are named, and a share is held out."""

import pickle
import shutil

import numpy
import pytest
import soundfile

from steadytrain.core.errors import InputError
from steadytrain.parler.data.audio import Recording, read_channels
from steadytrain.parler.data.faults import clip_faults
from steadytrain.parler.data.held_out import hold_out_clips
from tests.support.recordings import SOUNDS, needs_prompts, prompt_texts
from tests.support.speech import GOLDEN, chirp, column_of, edit_json, texts, train_parler, write_clips

VOICE = chirp(0, 0.2)
HISS = numpy.random.default_rng(0).normal(0, 1e-3, 16_000).astype(numpy.float32)


def faults(samples, text="one"):
    channels = samples.reshape(len(samples), -1)
    found = clip_faults(channels, Recording(channels.mean(axis=1), 16_000), text)
    return [(fault.reason, fault.is_certain) for fault in found]


@pytest.mark.parametrize(
    ("samples", "text", "reason", "is_certain"),
    [
        (0 * VOICE, "one", "silent", True),
        (0 * VOICE + 0.3, "one", "silent", True),
        (HISS, "one", "silent", True),
        (numpy.stack([VOICE, -0.95 * VOICE], 1), "one", "channels that cancel", True),
        (chirp(0, 2), "three lazy dogs " * 26, "far more text", True),
        (chirp(0, 2), "three lazy dogs " * 7, "much text", False),
        (chirp(0, 9), "one", "little text", False),
        (numpy.concatenate([VOICE, HISS, HISS, HISS]), "one", "seconds of silence", False),
        (numpy.pad(VOICE, (40_000, 0)), "one", "seconds of silence", False),
        (numpy.pad(VOICE / 100, 8000), "one", "nearly silent", False),
    ],
)
def test_each_fault_is_found_alone(samples, text, reason, is_certain):
    ((found, certainty),) = faults(samples, text)
    assert (reason in found, certainty) == (True, is_certain)


def test_silent_channels_beside_a_sounding_one_are_no_fault():
    assert not faults(numpy.stack([VOICE, *[0 * VOICE] * 5], 1))


@needs_prompts
def test_real_speech_passes_and_real_silence_does_not():
    def is_faulty(name, text):
        channels, rate = read_channels(str(SOUNDS / f"{name}.wav"), 35)
        return [fault.is_certain for fault in clip_faults(channels, Recording(channels[:, 0], rate), text)]

    assert not [name for name, text in prompt_texts().items() if any(is_faulty(name, text))]
    assert is_faulty("silence/2", "two") == [True]


@pytest.fixture
def spoiled(tmp_path):
    folder = write_clips(tmp_path / "clips", count=6)
    soundfile.write(folder / "clip01.wav", 0 * VOICE, 16_000)
    soundfile.write(folder / "clip02.wav", numpy.stack([VOICE, -VOICE], 1), 16_000)
    return folder


def test_they_are_named_counted_and_left_out_unless_wanted(prepare, spoiled, capsys):
    assert texts(prepare(spoiled)) == ["one", "four", "five over the fox", "six there"]
    assert f"1 silent: {spoiled / 'clip01.wav'}\n" in capsys.readouterr().err
    assert len(prepare(spoiled, keep_bad_clips=True)) == 6
    assert "which are kept:\n  1 silent" in capsys.readouterr().err


def test_a_run_of_release_0_1_keeps_its_clips_and_its_optimizer(spoiled, tmp_path):
    run = {"model_name_or_path": GOLDEN / "v1", "train_dataset_name": spoiled, "max_steps": 3, "save_steps": 1}
    run |= {"cache_dir": tmp_path / "cache"}
    whole = train_parler(**run, output_dir=tmp_path / "whole", keep_bad_clips=True)
    old = shutil.copytree(tmp_path / "whole/checkpoint-1", tmp_path / "old/checkpoint-1")
    edit_json(old / "steadytrain.json", lambda file: [file["options"].pop(key) for key in ("keep_bad_clips", "optim")])

    for stop in (2, 3):  # the choice is handed on
        rows = train_parler(**run | {"max_steps": stop}, output_dir=old.parent, optim="adamw_bnb_8bit")
        assert column_of(rows, "epoch") == column_of(whole, "epoch")[1:stop]
    assert column_of(rows)[0] == column_of(whole)[1]


def held_texts(parts, split="eval"):
    return [parts[split].text("prompt", row) for row in range(len(parts[split]))]


def test_a_held_out_clip_stays_held_out_as_the_data_grows_and_moves(prepare, tmp_path):
    few, many = (prepare(write_clips(tmp_path / str(count), count, spread=0.002)).clips for count in (10, 16))
    before, after = hold_out_clips(few, 0.3, None), hold_out_clips(many, 0.3, None)

    assert 1 < len(before["eval"]) < 6
    for split in ("train", "eval"):
        assert held_texts(after, split)[: len(before[split])] == held_texts(before, split)
    assert sorted(held_texts(after) + held_texts(after, "train")) == sorted(many.table["prompt"].to_pylist())

    part = pickle.loads(pickle.dumps(after["eval"]))
    for row, text in enumerate(held_texts(after)):
        place = many.table["prompt"].to_pylist().index(text)
        assert part.labels(row).equal(many.labels(place))
        assert part.tokens("prompt_input_ids", row) == many.tokens("prompt_input_ids", place)
        assert part.label_steps()[row] == len(part.labels(row))
        assert part.token_counts("input_ids")[row] == len(part.tokens("input_ids", row))

    limited = hold_out_clips(many, 0.3, 1)
    assert (len(limited["eval"]), len(limited["train"])) == (1, len(after["train"]))
    with pytest.raises(InputError, match="no clip to train on"):
        hold_out_clips(prepare(tmp_path / "10", max_train_samples=1).clips, 0.3, None)
