"""Which clips a name stands for, and in which order."""

import re

import datasets
import pytest
import soundfile

from steadytrain.core.errors import InputError
from tests.support.speech import chirp, spoken, texts, wav_bytes, write_clips, write_speech_dataset


def saved_dataset(folder, rows):
    datasets.Dataset.from_list(rows).save_to_disk(folder)
    return folder


def test_a_folders_rows_are_paired_and_counted_in_the_order_of_its_table(prepare, tmp_path):
    folder = write_clips(tmp_path / "clips", count=3)
    (folder / "metadata.csv").write_text("file_name,text\nclip02.wav,two\nclip00.wav,zero\nclip01.wav,one\n")
    metadata = write_speech_dataset(tmp_path / "texts", {"train": [{"text": f"clip0{n}.wav"} for n in (2, 0, 1)]})

    samples = prepare(folder, train_metadata_dataset_name=metadata)
    assert texts(samples, "name") == [str(folder / text) for text in texts(samples)]
    assert texts(prepare(folder, max_train_samples=1)) == texts(prepare(folder, train_dataset_samples=1)) == ["two"]


@pytest.mark.parametrize("output", ["out", "."])
def test_generated_and_held_out_clips_inside_the_data_are_not_trained_on(output, prepare, tmp_path):
    folder = tmp_path / "clips"
    write_clips(folder / "anna", count=1)
    write_clips(folder / output / "samples/step-000002", count=2)
    flags = {"output_dir": folder / output, "eval_dataset_name": write_clips(folder / "held-out", count=4)}
    assert [len(prepare(folder, split, **flags)) for split in ("train", "eval")] == [1, 4]


def test_training_clips_inside_the_held_out_folder_are_not_evaluated_on(prepare, tmp_path):
    write_clips(tmp_path / "all/bob", count=1)
    assert len(prepare(write_clips(tmp_path / "all/anna", count=2), "eval", eval_dataset_name=tmp_path / "all")) == 1


def test_a_held_out_folder_gives_its_train_split_last(prepare, tmp_path):
    training, held_out = write_clips(tmp_path / "clips", count=1), tmp_path / "held-out"
    for split, count in [("train", 4), ("validation", 3), ("test", 2)]:
        write_clips(held_out / split, count)
        assert len(prepare(training, "eval", eval_dataset_name=held_out)) == count

    (held_out / "test/metadata.csv").write_text("file_name,words\nclip00.wav,one\n")
    with pytest.raises(InputError, match="no column 'text'"):
        prepare(training, "eval", eval_dataset_name=held_out)


def test_the_training_folder_is_known_under_any_spelling(prepare, tmp_path):
    folder = write_clips(tmp_path / "clips", count=1)
    (tmp_path / "link").symlink_to(folder)
    for spelling in (f"{folder}/", tmp_path / "link"):
        with pytest.raises(InputError, match="no folder for the split 'test'"):
            prepare(folder, "eval", eval_dataset_name=spelling)


def test_a_saved_data_set_without_splits_is_only_what_it_was_named_for(prepare, tmp_path):
    first, second = (saved_dataset(tmp_path / text, [{"audio": wav_bytes(0, 0.1), "text": text}]) for text in "ab")
    assert texts(prepare(first, "eval", eval_dataset_name=second)) == ["b"]
    with pytest.raises(InputError, match=r"no split 'test'.*--eval_dataset_name"):
        prepare(first, "eval")
    with pytest.raises(InputError, match=r"no split 'dev'.*--train_split_name"):
        prepare(first, train_split_name="dev")
    with pytest.raises(InputError, match="no config 'clean'"):
        prepare(first, train_dataset_config_name="clean")


def test_saved_texts_of_the_training_split_are_not_given_to_the_held_out_one(prepare, tmp_path):
    data = write_speech_dataset(tmp_path / "set", {"train": spoken(1), "test": spoken(1)})
    metadata = saved_dataset(tmp_path / "texts", [{"text": "right"}])
    assert texts(prepare(data, train_metadata_dataset_name=metadata, train_split_name="test")) == ["right"]
    assert texts(prepare(data, "eval", eval_metadata_dataset_name=metadata)) == ["right"]
    with pytest.raises(InputError, match=r"--eval_metadata_dataset_name.*no split 'test'"):
        prepare(data, "eval", train_metadata_dataset_name=metadata)


def test_clips_outside_the_split_are_counted_and_stop_the_run_unless_they_are_another(prepare, tmp_path, capsys):
    write_clips(tmp_path / "clips/train", count=1)
    write_clips(tmp_path / "clips/dev", count=2)
    assert len(prepare(tmp_path / "clips")) == 1
    assert "leaves out 2 clips in dev/" in capsys.readouterr().out
    (tmp_path / "clips/dev").rename(tmp_path / "clips/extra")
    with pytest.raises(InputError, match=r"(?s)\(2\): \S*extra/clip00.*--skip_bad_samples"):
        prepare(tmp_path / "clips")


def test_a_speaker_with_the_name_of_a_split_is_left_out_only_if_the_run_asks_for_that_split(prepare, tmp_path):
    folder = tmp_path / "clips"
    for speaker in ("anna", "bob", "dev"):
        write_clips(folder / speaker, count=1)
    stop = r"(?s)named like a held-out split.*dev/clip00.*--skip_bad_samples"
    for flags in ({}, {"eval_split_name": "dev"}):
        with pytest.raises(InputError, match=stop):
            prepare(folder, **flags)
    with pytest.raises(InputError, match=stop):
        prepare(write_clips(tmp_path / "other", count=1), "eval", eval_dataset_name=folder)
    evaluating = {"do_train": True, "do_eval": True, "eval_split_name": "dev"}
    assert len(prepare(folder, **evaluating)) == len(prepare(folder, data_rules=1)) == 2
    assert len(prepare(folder, "eval", **evaluating)) == 1


def test_formats_that_cannot_be_read_are_counted_unless_they_were_converted(prepare, tmp_path):
    folder = write_clips(tmp_path / "clips", count=1)
    for name in ("clip00.m4a", "phone.m4a"):
        (folder / name).write_bytes(b"sound")
    (folder / "originals").mkdir()
    (folder / "originals/clip00.mp4").write_bytes(b"sound")
    with pytest.raises(InputError, match=r"in a format that cannot be read.*\(1\): \S*phone"):
        prepare(folder)

    for name in ("clip00.wav", "metadata.csv"):
        (folder / name).unlink()
    with pytest.raises(InputError, match=r"in a format that cannot be read.*\(3\)"):
        prepare(folder)


def test_a_stray_file_does_not_change_the_kind_of_a_source(prepare, tmp_path):
    data = write_speech_dataset(tmp_path / "set", {"train": spoken(2)})
    (data / "example.wav").write_bytes(wav_bytes(0, 0.1))
    assert texts(prepare(data)) == ["clip 0", "clip 1"]

    folder = write_speech_dataset(write_clips(tmp_path / "clips", count=1), {"statistics": [{"mean": 1}]})
    assert texts(prepare(folder)) == ["one"]


@pytest.mark.parametrize("cell", [1.5, [0.0, 0.5], {"array": [0.0, 0.5]}])
def test_a_column_that_holds_no_sound_is_refused(cell, prepare, tmp_path):
    data = write_speech_dataset(tmp_path / "set", {"train": spoken(1, other=[cell])})
    with pytest.raises(InputError, match=r"column 'other'.*--target_audio_column_name"):
        prepare(data, target_audio_column_name="other")


def test_an_absent_column_of_a_folder_is_reported_with_the_real_header(prepare, tmp_path):
    folder = write_clips(tmp_path / "clips", count=1)
    with pytest.raises(InputError, match=r"no column 'nope'\. Its columns are: 'file_name', 'text', 'description'"):
        prepare(folder, description_column_name="nope")

    (folder / "metadata.csv").rename(folder / "clip00.txt")
    with pytest.raises(InputError, match=r"No clip.*'nope'.*--description_column_name"):
        prepare(folder, description_column_name="nope")


def test_a_metadata_set_without_texts_is_refused(prepare, tmp_path):
    metadata = write_speech_dataset(tmp_path / "texts", {"train": [{"voice": "calm"}]})
    flags = {"data": write_clips(tmp_path / "clips", count=1), "train_metadata_dataset_name": metadata}
    with pytest.raises(InputError, match=r"no column of texts.*voice"):
        prepare(**flags)
    assert texts(prepare(**flags, description_column_name="voice"), "description") == ["calm"]


def clips_without_a_table(folder, count):
    (write_clips(folder, count) / "metadata.csv").unlink()
    return folder


def test_sound_files_beside_a_table_for_each_split(prepare, tmp_path):
    folder = clips_without_a_table(tmp_path / "clips", 2)
    (folder / "train.csv").write_text("audio,text\nclip01.wav,one\n")
    (folder / "test.csv").write_text(f"audio,text\n{folder}/clip00.wav,zero\n")
    assert [texts(prepare(folder, split)) for split in ("train", "eval")] == [["one"], ["zero"]]


def test_a_card_chooses_the_table_beside_sound_files(prepare, tmp_path):
    folder = clips_without_a_table(tmp_path / "clips", 2)
    (folder / "rows.csv").write_text("audio,text\nclip01.wav,one\n")
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: rows.csv\n---\n")
    assert texts(prepare(folder)) == ["one"]


@pytest.mark.parametrize("cell", ["clip00.wav", {"bytes": None, "path": "clip00.wav"}])
def test_paths_in_a_data_set_start_in_its_folder(cell, prepare, tmp_path):
    folder = clips_without_a_table(tmp_path / "clips", 1)
    datasets.Dataset.from_dict({"audio": [cell], "text": ["one"]}).to_parquet(folder / "train.parquet")
    before = prepare(folder).label_steps
    (folder / "clip00.wav").write_bytes(wav_bytes(0, 0.3))
    assert prepare(folder).label_steps > before


def test_parts_of_a_folder(prepare, tmp_path):
    folder = write_clips(tmp_path / "clips", count=5)
    flags = {"train_split_name": "train[20%:]", "eval_split_name": "train[:20%]"}
    whole = texts(prepare(folder))
    assert [texts(prepare(folder, split, **flags)) for split in ("eval", "train")] == [whole[:1], whole[1:]]
    with pytest.raises(InputError, match=r"no part of one.*--train_split_name"):
        prepare(folder, train_split_name="train[:half]")


def test_unread_texts_and_other_encodings_are_reported(prepare, tmp_path, capsys):
    folder = write_clips(tmp_path / "clips", count=1)
    (folder / "metadata.csv").write_bytes("clip00|a cat, кот\n".encode("cp1251"))
    (folder / "clip00.txt").write_text("other words")
    assert texts(prepare(folder, text_encoding="cp1251")) == ["a cat, кот"]
    assert re.search(r"not read, text files.*: clip00\.txt", capsys.readouterr().out)
    with pytest.raises(InputError, match=r"metadata\.csv, line 1: .*--text_encoding"):
        prepare(folder)


def test_faint_and_muffled_clips_are_counted(prepare, tmp_path, capsys):
    folder = write_clips(tmp_path / "clips", count=3)
    soundfile.write(folder / "clip00.wav", chirp(0, 0.1) / 32, 16_000)
    soundfile.write(folder / "clip01.wav", chirp(0, 0.1, 8000), 8000)
    assert len(prepare(folder)) == 3
    report = capsys.readouterr().err
    assert f"nearly silent (1): {folder}/clip00.wav" in report
    assert f"recorded at under 16,000 Hz, and so muffled (1): {folder}/clip01.wav" in report


@pytest.mark.parametrize(
    "flag", ["data", "train_metadata_dataset_name", "save_to_disk", "output_dir", "model_name_or_path"]
)
def test_a_link_that_leads_to_itself_is_refused(flag, prepare, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="loop"):
        prepare(**{"data": write_clips(tmp_path / "clips", count=1), flag: tmp_path / "loop"})


def test_a_splits_own_folder_may_hold_only_its_table(prepare, tmp_path):
    clips_without_a_table(tmp_path / "files", 2)
    for number, split in enumerate(["train", "test"]):
        (tmp_path / split).mkdir()
        (tmp_path / split / "metadata.jsonl").write_text(
            f'{{"file_name": "../files/clip0{number}.wav", "text": "{split}"}}'
        )
    assert texts(prepare(tmp_path / "train")) == texts(prepare(tmp_path)) == ["train"]
    assert texts(prepare(tmp_path / "train", "eval", eval_dataset_name=tmp_path / "test")) == ["test"]
