"""Clips that cannot be right stop the run, doubtful ones are named, and a share is held out."""

import io
import pickle
import shutil

import numpy
import pytest
import soundfile

from steadytrain.core.errors import InputError
from steadytrain.parler.data.audio import Recording, read_channels
from steadytrain.parler.data.faults import clip_faults
from steadytrain.parler.data.held_out import hold_out_clips
from steadytrain.parler.data.report import UNKNOWN_WORDS, ClipReport
from steadytrain.parler.data.stretches import Stretch
from steadytrain.parler.recordings.reading import LongRecording
from tests.support.recordings import SOUNDS, needs_prompts, prompt_texts
from tests.support.speech import GOLDEN, chirp, column_of, edit_json, texts, train_parler, wav_bytes, write_clips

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
        channels, rate, _ = read_channels(str(SOUNDS / f"{name}.wav"), 35)
        return [fault.is_certain for fault in clip_faults(channels, Recording(channels[:, 0], rate), text)]

    assert not [name for name, text in prompt_texts().items() if any(is_faulty(name, text))]
    assert is_faulty("silence/2", "two") == [True]


@pytest.fixture
def spoiled(tmp_path):
    folder = write_clips(tmp_path / "clips", count=6)
    soundfile.write(folder / "clip01.wav", 0 * VOICE, 16_000)
    soundfile.write(folder / "clip02.wav", numpy.stack([VOICE, -VOICE], 1), 16_000)
    return folder


def test_they_stop_the_run_unless_they_are_skipped_or_wanted(prepare, spoiled, tmp_path, capsys):
    table = {"save_to_disk": tmp_path / "table"}
    for data in (spoiled, spoiled, None):  # with a cold cache, a warm one, and the table alone
        with pytest.raises(InputError, match=r"(?s)silent \(1\): \S*clip01.*2 clips.*--skip_bad_samples"):
            prepare(data, **table)
    assert texts(prepare(None, **table, skip_bad_samples=True)) == ["one", "four", "five over the fox", "six there"]
    assert f"silent (1): {spoiled / 'clip01.wav'}\n" in capsys.readouterr().err
    assert len(prepare(spoiled, keep_bad_clips=True)) == 6
    assert "which are kept:\n  silent (1)" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["garbage", "absent", "empty", "no text", "no row"])
def test_one_broken_clip_stops_the_run(fault, prepare, tmp_path):
    folder = write_clips(tmp_path / "clips", count=3, spread=0)
    clip, table = folder / "clip01.wav", folder / "metadata.csv"
    rows = {"no text": "clip01.wav,\n", "no row": ""}.get(fault, "clip01.wav,two\n")
    table.write_text(f"file_name,text\nclip00.wav,one\n{rows}clip02.wav,three\n")
    if fault in ("garbage", "empty"):
        clip.write_bytes(b"no sound" if fault == "garbage" else wav_bytes(0, 0))
    elif fault == "absent":
        clip.unlink()
    with pytest.raises(InputError, match=r"(?s)clip01\.wav.*--skip_bad_samples"):
        prepare(folder)


def mp3_bytes(samples, mode="VARIABLE", has_header=True):
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="MP3", bitrate_mode=mode, compression_level=0.5)
    content = file.getvalue()
    return content if has_header else content[content.index(content[:2], 4) :]  # the header fills the first frame


@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
def test_an_mp3_that_holds_less_than_it_promises_stops_the_run(mode, prepare, tmp_path):
    folder, whole = write_clips(tmp_path / "clips", count=1), mp3_bytes(chirp(0, 1), mode)
    (folder / "cut.mp3").write_bytes(whole[: len(whole) * 2 // 3])
    (folder / "metadata.csv").write_text("clip00|one\ncut|two\n")
    with pytest.raises(InputError, match=r"(?s)cut\.mp3.*cut short.*--skip_bad_samples"):
        prepare(folder)
    assert len(prepare(folder, data_rules=1)) == 2
    with pytest.raises(ValueError, match="cut short"):
        LongRecording(folder / "cut.mp3")


@pytest.mark.parametrize("tag", [b"", b"TAG" + bytes(125)], ids=["bare", "tagged"])
def test_mp3_files_that_were_joined_end_to_end_are_not_taken_for_the_first(tag, tmp_path):
    part = mp3_bytes(chirp(0, 1)) + tag
    (path := tmp_path / "a.mp3").write_bytes(2 * part)

    assert read_channels(part, 9)[2] == 1
    for read in (lambda: read_channels(str(path), 9), lambda: LongRecording(path)):
        with pytest.raises(ValueError, match="joined end to end"):
            read()


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
@pytest.mark.parametrize("loud_part", [0, 1])
def test_a_sound_mp3_is_read_to_its_end(loud_part, mode, has_header, tmp_path):
    """Without a header, the first frame makes the length seem far too short or too long."""
    parts = numpy.zeros((2, 16_000))
    parts[loud_part] = 200 * HISS
    (path := tmp_path / "a.mp3").write_bytes(mp3_bytes(parts.ravel(), mode, has_header))
    assert 32_000 <= len(read_channels(str(path), 9)[0]) == LongRecording(path).length < 34_000
    assert len(read_channels(path.read_bytes(), 9, Stretch(1.5, 2))[0]) == 8000


def test_limits_stop_the_run_only_if_they_cost_most_of_the_speech(prepare, tmp_path):
    folder = write_clips(tmp_path / "clips", count=3, spread=0)
    soundfile.write(folder / "clip02.wav", chirp(0, 0.6), 16_000)
    assert texts(prepare(folder, min_duration_in_seconds=0.15)) == ["three lazy dogs"]
    with pytest.raises(InputError, match=r"(?s)--max_duration_in_seconds \(1\).*75% of the speech.*--skip_bad"):
        prepare(folder, max_duration_in_seconds=0.15)

    (folder / "metadata.csv").write_text("clip00|one\nclip01|hello there 世\nclip02|你好世界 hi\n", encoding="utf-8")
    with pytest.raises(
        InputError, match=r"(?s)<unk> to the tokenizer \(1\).*75% of the speech.*--prompt_tokenizer_name"
    ):
        prepare(folder)
    assert texts(prepare(folder, skip_bad_samples=True)) == ["one", "hello there 世"]
    assert len(prepare(folder, keep_bad_clips=True)) == len(prepare(folder, data_rules=1)) == 3


@pytest.mark.parametrize(
    ("kind", "reason"), [("dropped", "over --max_text_length"), ("dropped", "unreadable"), ("doubtful", UNKNOWN_WORDS)]
)
def test_an_early_table_stops_a_run_only_if_it_lacks_most_of_its_clips(kind, reason):
    report, kept = ClipReport.from_notes({kind: {reason: [3, ["a", "b", "c"]]}}), 3 * (kind == "doubtful")
    assert not report.objections(kept + 3)
    assert report.objections(kept + 2)


def test_a_run_of_release_0_1_keeps_its_clips_and_its_optimizer(spoiled, tmp_path):
    (spoiled / "clip03.wav").write_bytes(b"no sound")
    (spoiled / "metadata.csv").write_text((spoiled / "metadata.csv").read_text().replace("text,", "text,end,"))
    run = {"model_name_or_path": GOLDEN / "v1", "train_dataset_name": spoiled, "max_steps": 3, "save_steps": 1}
    run |= {"cache_dir": tmp_path / "cache"}
    later = {"keep_bad_clips": True, "skip_bad_samples": True, "ignore_start_and_end": True}
    whole = train_parler(**run, output_dir=tmp_path / "whole", **later)
    old = shutil.copytree(tmp_path / "whole/checkpoint-1", tmp_path / "old/checkpoint-1")
    edit_json(
        old / "steadytrain.json", lambda file: [file["options"].pop(key) for key in (*later, "optim", "data_rules")]
    )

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
    with pytest.raises(InputError, match="nothing to train on"):
        hold_out_clips(prepare(tmp_path / "10", max_train_samples=1).clips, 0.3, None)
