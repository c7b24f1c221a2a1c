"""From folders and data sets to prepared clips."""

import json
import os
import pickle
import re
import shutil
import tracemalloc

import datasets
import numpy
import pytest
import soundfile
import torch

from steadytrain.core.data.cache import cache_key
from steadytrain.core.data.sampler import StepPlan
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.files import stamp_of_files
from steadytrain.core.randomness import Draw
from steadytrain.parler.modeling.codec import AudioCodec
from steadytrain.parler.modeling.delay_pattern import LABEL_PADDING, undelay_codes
from steadytrain.parler.training.setup import read_assets
from tests.support.speech import (
    GOLDEN,
    chirp,
    letter_tokenizer,
    read_recording,
    spoil_tensor,
    spoken,
    texts,
    tiny_parler,
    wav_bytes,
    write_clips,
    write_speech_dataset,
)


@pytest.fixture
def encoded(monkeypatch):
    """The length of each waveform that reaches the codec."""
    lengths, encode = [], AudioCodec.encode

    def counting(self, waveforms):
        lengths.extend(map(len, waveforms))
        return encode(self, waveforms)

    monkeypatch.setattr(AudioCodec, "encode", counting)
    return lengths


def labels_by_prompt(samples):
    return dict(zip(texts(samples), texts(samples, "labels"), strict=True))


def test_any_format_rate_and_channel_count_with_text_files(prepare, tmp_path, capsys):
    folder = tmp_path / "clips"
    folder.mkdir()
    for name, rate, channels in [("a.wav", 8000, 1), ("b.flac", 48_000, 2), ("c.MP3", 22_050, 2), ("d.ogg", 44_100, 6)]:
        soundfile.write(folder / name, numpy.tile(chirp(0, 0.5, rate)[:, None], channels), rate)
        (folder / name).with_suffix(".txt").write_text(f"say {name[0]}\n")

    samples = prepare(folder, default_description="A deep voice.")
    assert texts(samples) == ["say a", "say b", "say c", "say d"]
    assert texts(samples, "description") == ["A deep voice."] * 4
    assert (samples.label_steps - 9).tolist() == [44] * 4
    assert "No description for 4 train clips" in capsys.readouterr().out


def test_channels_are_averaged_and_a_long_file_is_not_read_to_its_end(tmp_path):
    soundfile.write(tmp_path / "a.wav", numpy.tile([0.5, 0.0], (8000, 1)), 8000)
    recording = read_recording(str(tmp_path / "a.wav"), max_seconds=0.25)
    assert recording.samples.tolist() == [0.25] * 2001


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "clip00|Dr. X|Doctor X\nclip01|two|two\n"),
        ("metadata.csv", "file_name;Transcript\nwavs/clip00.wav;Doctor X\nwavs/clip01.wav;two\n"),
        (
            "metadata.jsonl",
            '{"file_name": "wavs/clip00.wav", "text": "Doctor X"}\n{"file_name": "wavs/clip01.wav", "text": "two"}\n',
        ),
    ],
)
def test_tables(name, table, prepare, tmp_path):
    (write_clips(tmp_path / "set/wavs", count=2) / "metadata.csv").unlink()
    (tmp_path / "set" / name).write_text(table)
    assert texts(prepare(tmp_path / "set")) == ["Doctor X", "two"]


def test_labels_are_the_codecs_codes(prepare, tmp_path):
    samples = prepare(write_clips(tmp_path / "clips", count=3))
    codec = read_assets(samples.options).codec
    for index in range(3):
        waveform = read_recording(samples.name(index), 10).at_rate(44_100)
        [codes] = codec.encode([torch.from_numpy(waveform)])
        assert torch.equal(undelay_codes(samples.clips.labels(index).T, codes.shape[1]), codes)
        assert samples.weight(index) == codes.shape[1] + 1


def test_dropped_clips_are_counted_by_reason_and_unreadable_ones_named_in_every_run(prepare, tmp_path, capsys):
    folder = write_clips(tmp_path / "clips", count=8, spread=0.1)
    (folder / "clip01.wav").write_bytes(b"not sound")
    table = folder / "metadata.csv"
    table.write_text(table.read_text().replace("three lazy dogs", "dogs " * 30))
    (folder / "clip03.wav").unlink()
    soundfile.write(folder / "clip04.wav", numpy.full(4000, numpy.nan), 16_000, "FLOAT")
    shutil.copy(folder / "clip00.wav", folder / "unlisted.wav")
    limits = {"min_duration_in_seconds": 0.1, "max_duration_in_seconds": 0.8, "max_prompt_token_length": 25}
    for _ in range(2):
        samples = prepare(folder, **limits, skip_bad_samples=True)
        report = capsys.readouterr().err.partition("Dropped:")[2]
        assert texts(samples) == ["six there", "seven"]
        assert "unreadable (3)" in report
        assert re.findall(r"(\w+ --\w{5}|without a row).* \(1\):", report) == [
            "without a row",
            "under --min_d",
            "over --max_p",
            "over --max_d",
        ]
        assert all(name in report for name in ["clip01.wav", "clip03.wav (No such file", "clip04.wav (it holds NaN"])


def test_nothing_usable_is_an_error_with_the_reasons(prepare, tmp_path):
    with pytest.raises(InputError, match=r"no usable clip(.|\n)*over --max_text_length \(2\)"):
        prepare(write_clips(tmp_path / "clips", count=2), max_text_length=5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prompt_column_name": "words"}, "no column 'words'.*'text'.*--prompt_column_name"),
        ({"description_column_name": "voice"}, "no column 'voice'.*--description_column_name"),
        ({"target_audio_column_name": "sound"}, "no column 'sound'.*--target_audio_column_name"),
        ({"train_split_name": "dev"}, "--train_dataset_name.*dev"),
    ],
)
def test_a_wrong_column_or_split_is_named_before_the_model_is_looked_at(flags, message, prepare, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(
            write_speech_dataset(tmp_path / "set", {"train": spoken(1)}),
            model_name_or_path=tmp_path / "absent",
            **flags,
        )


def test_joined_sets_with_row_counts_and_metadata_that_corrects_the_transcript(prepare, tmp_path):
    first = write_speech_dataset(tmp_path / "first", {"train": spoken(3)})
    metadata = write_speech_dataset(
        tmp_path / "texts", {"train": [{"text": f"right {n}", "text_description": f"voice {n}"} for n in range(3)]}
    )
    datasets.Dataset.from_list([{"audio": wav_bytes(5, 0.1), "text": "saved"}]).save_to_disk(tmp_path / "second")
    folder = write_clips(tmp_path / "third", count=2)

    names = f"{first}+{tmp_path / 'second'}+{folder}"
    samples = prepare(names, train_metadata_dataset_name=f"{metadata}++", train_dataset_samples="2+9+1")
    assert texts(samples) == ["right 0", "right 1", "saved", "one"]
    assert texts(samples, "description") == ["voice 0", "voice 1", "A person speaks clearly.", "A man talks fast."]
    assert texts(prepare(names, max_train_samples=4)) == ["clip 0", "clip 1", "clip 2", "saved"]


def test_metadata_is_paired_by_id_or_refused(prepare, tmp_path):
    audio = write_speech_dataset(tmp_path / "audio", {"train": spoken(2, id=["a", "b"])})

    def joined(ids, **flags):
        metadata = write_speech_dataset(tmp_path / ids, {"train": [{"id": id, "text": f"text {id}"} for id in ids]})
        return texts(prepare(audio, train_metadata_dataset_name=metadata, **flags))

    assert joined("cba", id_column_name="id") == ["text a", "text b"]
    with pytest.raises(InputError, match=r"same ids in another order.*--id_column_name"):
        joined("ba")
    with pytest.raises(InputError, match=r"--id_column_name.*do not both have the column 'key'"):
        joined("ab", id_column_name="key")
    with pytest.raises(InputError, match=r"has 2 rows.*has 3.*--id_column_name"):
        joined("abc")
    with pytest.raises(InputError, match=r"no row for these ids.*: b\."):
        joined("ax", id_column_name="id")


def test_held_out_data(prepare, tmp_path):
    data = write_speech_dataset(tmp_path / "set", {"train": spoken(1), "test": spoken(8)})
    chosen = [texts(prepare(data, "eval", max_eval_samples=3, seed=seed)) for seed in (1, 2)]
    assert len(chosen[0]) == 3
    assert chosen[0] != chosen[1]

    folder = write_clips(tmp_path / "clips", count=2)
    assert texts(prepare(data, "eval", eval_dataset_name=folder)) == ["one", "two quick"]
    with pytest.raises(InputError, match=r"no folder for the split 'test'.*--eval_dataset_name"):
        prepare(folder, "eval")


@pytest.mark.parametrize("keep_table", [False, True])
def test_a_reused_cache_never_pairs_new_text_with_old_sound(keep_table, prepare, tmp_path, encoded):
    folder = write_clips(tmp_path / "clips", count=3, spread=0)
    places = {"temporary_save_to_disk": tmp_path / "codes", "save_to_disk": tmp_path / "table" if keep_table else None}
    before = labels_by_prompt(prepare(folder, **places))
    assert before["one"] != before["two quick"]

    first, second = folder / "clip00.wav", folder / "clip01.wav"
    sounds, times = [first.read_bytes(), second.read_bytes()], [first.stat(), second.stat()]
    for path, sound, old in zip([first, second], reversed(sounds), times, strict=True):
        path.write_bytes(sound)
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))  # the same name, size and date
    samples = prepare(folder, **places)

    assert labels_by_prompt(samples) == before | {"one": before["two quick"], "two quick": before["one"]}
    assert len(encoded) == 3
    assert list(samples.clips.paths[0].parent.iterdir()) == samples.clips.paths


def test_a_stored_table_is_replaced_only_where_nothing_is_lost(prepare, tmp_path, encoded, monkeypatch):
    folder, tables, encode = write_clips(tmp_path / "clips", count=2), tmp_path / "tables", AudioCodec.encode

    def table_of(program):
        monkeypatch.setattr("steadytrain.parler.data.encode.source_key", lambda *_, **__: program)
        return prepare(folder, save_to_disk=tables).clips.paths[0]

    table_of("first")
    same = table_of("the same encoding")
    monkeypatch.setattr(AudioCodec, "encode", lambda *given: [codes // 2 for codes in encode(*given)])
    other = table_of("another encoding")
    assert set(tables.iterdir()) == {same, other}

    (folder / "clip00.wav").unlink()
    with pytest.raises(InputError, match="--skip_bad_samples"):
        table_of("another encoding")
    assert other.exists()


def test_a_table_of_release_0_2_outlives_new_runs_and_serves_its_own(prepare, tmp_path, monkeypatch):
    folder, flags = write_clips(tmp_path / "clips", count=1), {"save_to_disk": tmp_path / "tables"}
    made = prepare(folder, **flags).clips.paths[0]
    left_out = {"without a transcript": [], "in a format that cannot be read (convert them to WAV or FLAC)": []}
    stamp = stamp_of_files(
        [os.fsencode(folder / "clip00.wav")], repr(([["one"], ["A man talks fast."], [None]], left_out))
    )
    stored = made.rename(made.with_name(f"{made.name[:22]}-{cache_key([stamp])[:16]}.arrow"))  # as it was named

    assert prepare(folder, **flags).clips.paths != [stored]
    assert len(prepare(None, **flags)) == 1  # two tables with the same rows leave no doubt
    monkeypatch.delattr("steadytrain.parler.data.encode.read_channels")
    assert prepare(folder, **flags, data_rules=1).clips.paths == [stored]
    assert made.exists()


def test_prepared_data_in_the_cache_is_for_its_owner_alone(prepare, tmp_path):
    table = prepare(write_clips(tmp_path / "clips", count=1)).clips.paths[0]
    assert any(not folder.stat().st_mode & 0o077 for folder in table.parents if tmp_path in folder.parents)


def test_what_is_encoded_again(prepare, tmp_path, encoded, monkeypatch):
    folder = write_clips(tmp_path / "clips", count=2)
    prepare(folder)
    with monkeypatch.context() as patch:
        patch.delattr("steadytrain.parler.data.encode.read_channels")  # a complete cache needs no sound at all
        prepare(folder)
    (folder / "metadata.csv").write_text("file_name,text\nclip00.wav,edited\n")
    (folder / "clip01.wav").unlink()
    assert texts(prepare(folder)) == ["edited"]
    assert len(encoded) == 2

    assert prepare(folder, model_name_or_path=GOLDEN / "rope_gqa").clips.labels(0).shape[1] == 4
    prepare(folder, overwrite_cache=True)
    assert len(encoded) == 4


def test_interrupted_encoding_continues_where_it_stopped(prepare, tmp_path, encoded, monkeypatch):
    folder, encode = write_clips(tmp_path / "clips", count=5), AudioCodec.encode

    def dying(self, waveforms):
        if len(encoded) == 3:
            raise KeyboardInterrupt
        return encode(self, waveforms)

    with monkeypatch.context() as patch:
        patch.setattr(AudioCodec, "encode", dying)
        with pytest.raises(KeyboardInterrupt):
            prepare(folder)
    assert len(prepare(folder)) == len(encoded) == len(set(encoded)) == 5


@pytest.mark.slow
def test_memory_does_not_grow_with_the_amount_of_sound(prepare, tmp_path):
    peaks = []
    for count in (1, 8, 32):  # the first round pays for imports and the codec
        folder = tmp_path / f"clips{len(peaks)}"
        folder.mkdir()
        for index in range(count):
            (folder / f"{index}.wav").write_bytes(wav_bytes(0, 2.0))
            (folder / f"{index}.txt").write_text("words")
        if peaks:
            tracemalloc.start()
        samples = prepare(folder, audio_encoder_per_device_batch_size=1, save_codec_steps=4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 4 * 128_000  # a clip takes 128 kB, and there are 24 more
    assert len(pickle.dumps(samples)) < 20_000
    assert torch.equal(pickle.loads(pickle.dumps(samples)).clips.labels(31), samples.clips.labels(31))


def test_prepared_data_serves_without_its_source(prepare, tmp_path):
    ours = prepare(write_clips(tmp_path / "clips"), save_to_disk=tmp_path / "table")
    shutil.rmtree(tmp_path / "clips")
    assert labels_by_prompt(prepare(None, save_to_disk=tmp_path / "table")) == labels_by_prompt(ours)

    theirs = prepare(None, save_to_disk=GOLDEN / "written_by_parler_tts/prepared")
    for column in ("input_ids", "prompt_input_ids", "target_length"):
        assert texts(theirs, column) == texts(ours, column)
    assert (theirs.label_steps + 1).tolist() == ours.label_steps.tolist()  # parler-tts drops the last, partial frame
    with pytest.raises(InputError, match="another model's codec"):
        prepare(None, save_to_disk=tmp_path / "table", model_name_or_path=GOLDEN / "rope_gqa")


def test_prepared_data_is_refused_for_another_tokenizer(prepare, tmp_path):
    prepare(write_clips(tmp_path / "clips", count=2), save_to_disk=tmp_path / "table")
    letters = letter_tokenizer(tmp_path / "letters")
    for role in ("prompt", "description"):
        with pytest.raises(InputError, match=f"another {role} tokenizer"):
            prepare(None, save_to_disk=tmp_path / "table", **{f"{role}_tokenizer_name": letters})

    theirs = {"input_ids": [1], "prompt_input_ids": [90_000], "labels": [[0]] * 9, "target_length": 1}
    datasets.Dataset.from_list([theirs]).save_to_disk(tmp_path / "theirs/train")
    with pytest.raises(InputError, match="another prompt tokenizer"):
        prepare(None, save_to_disk=tmp_path / "theirs")


def test_prepared_data_says_what_it_is_and_which_flags_come_too_late(prepare, tmp_path, capsys):
    prepare(write_clips(tmp_path / "clips", count=2), save_to_disk=tmp_path / "table", max_text_length=99)
    assert len(prepare(None, save_to_disk=tmp_path / "table", max_train_samples=1, overwrite_cache=True)) == 2
    said = capsys.readouterr().out
    assert f"2 clips from {tmp_path / 'clips'} --max_text_length 99" in said
    assert "--max_train_samples has no effect" in said
    assert "--overwrite_cache has no effect" in said


def test_of_several_prepared_sets_only_a_lone_fitting_one_is_taken(prepare, tmp_path):
    table, first, second = tmp_path / "table", write_clips(tmp_path / "first", 1), write_clips(tmp_path / "second", 2)
    prepare(first, save_to_disk=table)
    prepare(second, save_to_disk=table, model_name_or_path=GOLDEN / "rope_gqa")
    assert len(prepare(None, save_to_disk=table)) == 1
    prepare(second, save_to_disk=table)
    with pytest.raises(InputError, match=r"(?s)several sets(?=.*1 clip from \S*first)(?=.*2 clips from \S*second)"):
        prepare(None, save_to_disk=table)


def test_absent_data_points_to_what_was_prepared(prepare, tmp_path):
    prepare(write_clips(tmp_path / "clips", count=1), save_to_disk=tmp_path / "table")
    shutil.rmtree(tmp_path / "clips")
    with pytest.raises(InputError, match=r"(?s)does not exist.*leave out --train_dataset_name"):
        prepare(tmp_path / "clips", save_to_disk=tmp_path / "table")


def test_prepared_data_of_a_later_format_is_refused(prepare, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("steadytrain.parler.data.prepared.PREPARED_FORMAT_VERSION", 99)
        prepare(write_clips(tmp_path / "clips", count=1), save_to_disk=tmp_path / "table")
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        prepare(None, save_to_disk=tmp_path / "table")


def test_the_codes_of_a_non_finite_codec_are_not_kept(prepare, tmp_path, encoded):
    model = spoil_tensor(tiny_parler(tmp_path / "model", "rope_gqa"), "audio_encoder.encoder.conv1.bias")
    with pytest.raises(NumericalError, match=r"clip00\.wav.*audio_encoder\.encoder\.conv1 "):
        prepare(write_clips(tmp_path / "clips", count=1), model_name_or_path=model)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_one_short_clip_is_described_in_plain_words(prepare, tmp_path):
    assert prepare(write_clips(tmp_path / "clips", count=1, seconds=0.5)).description == "1 clip, 0.5 seconds of speech"


def test_a_flac_file_needs_no_length_in_its_header(tmp_path):
    soundfile.write(tmp_path / "a.flac", chirp(0, 1), 16_000)
    piped = bytearray((tmp_path / "a.flac").read_bytes())
    piped[22:26] = bytes(4)
    assert read_recording(bytes(piped), max_seconds=5).seconds == 1


@pytest.mark.parametrize(("kind", "subtype"), [("OGG", "VORBIS"), ("OGG", "OPUS"), ("WAV", None), ("AIFF", None)])
def test_a_torn_file_is_unreadable(kind, subtype, tmp_path):
    soundfile.write(tmp_path / "a", chirp(0, 3), 16_000, subtype, format=kind)
    whole = (tmp_path / "a").read_bytes()
    assert read_recording(whole, max_seconds=5).seconds == 3
    with pytest.raises(ValueError, match="cut short"):
        read_recording(whole[: -50 if subtype else 50_000], max_seconds=5)


def test_a_wav_file_that_was_piped_is_whole():
    piped = bytearray(wav_bytes(0, 1))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    assert read_recording(bytes(piped), max_seconds=5).seconds == 1


@pytest.mark.parametrize("rate", [1, 100, 2**31 - 1])
def test_an_impossible_rate_is_the_fault_of_the_clip(rate):
    wav = bytearray(wav_bytes(0, 0.001))
    wav[24:28] = rate.to_bytes(4, "little")
    for stored in (bytes(wav), *({"array": [0.1, 0.2], "sampling_rate": claim} for claim in (rate, 0, None))):
        with pytest.raises(ValueError, match="claims a sampling rate"):
            read_recording(stored, max_seconds=35)


def test_padding(prepare, tmp_path):
    folder, draws = write_clips(tmp_path / "clips"), [Draw(0, 0), Draw(2, 0)]
    usual = prepare(folder, pad_to_multiple_of=8).batch(draws)
    assert usual.input_ids.shape[1] % 8 == usual.prompt_input_ids.shape[1] % 8 == 0
    assert usual.attention_mask[:, 0].all()
    assert usual.prompt_attention_mask[0].tolist() == sorted(usual.prompt_attention_mask[0].tolist())
    assert (usual.labels[:, -1, 0] == LABEL_PADDING).tolist() == [True, False]

    samples = prepare(folder, pad_to_max_length=True, max_prompt_token_length=30, prompt_padding_side="right")
    fixed = samples.batch(draws)
    assert (fixed.prompt_input_ids.shape[1], fixed.labels.shape[1]) == (30, samples.label_steps.max())
    assert fixed.prompt_attention_mask[:, 0].all()


def test_length_grouping_keeps_padding_low_and_shows_every_clip_once(prepare, tmp_path):
    samples = prepare(write_clips(tmp_path / "clips", count=1))
    samples.label_steps = numpy.random.default_rng(0).integers(170, 1700, 1003)
    samples.prompt_lengths = samples.label_steps // 25

    def epoch():
        plan = StepPlan(samples, seed=0, step_size=8)
        steps = plan.steps_from(plan.position_after(0))
        return [[draw.sample for draw in next(steps)[0]] for _ in range(plan.steps_per_epoch)]

    def padding(steps):
        return 1 - samples.label_steps.sum() / sum(len(step) * samples.label_steps[step].max() for step in steps)

    assert padding(epoch()) > 0.3
    samples.options.group_by_length = True
    grouped = epoch()
    assert padding(grouped) < 0.03
    assert sorted(index for step in grouped for index in step) == list(range(1003))
    longest = [samples.label_steps[step].max() for step in grouped[:50]]
    assert longest != sorted(longest)


def test_a_feature_extractor_for_another_rate_is_refused(prepare, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"sampling_rate": 24_000}))
    with pytest.raises(InputError, match="is for 24000 Hz"):
        prepare(write_clips(tmp_path / "clips", count=1), feature_extractor_name=tmp_path)


@pytest.mark.parametrize(("samples", "cause"), [([], "no audio"), ([0.5, 1e37], "far beyond full scale")])
def test_samples_that_are_no_sound_are_the_fault_of_the_clip_and_not_of_the_codec(samples, cause):
    with pytest.raises(ValueError, match=cause):
        read_recording({"array": samples, "sampling_rate": 16_000}, max_seconds=5)
