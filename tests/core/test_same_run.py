"""A resume is of the same run, and a finished run's files stay as they are."""

import errno
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.data.fingerprints import digest_rows, share_their_rows
from steadytrain.core.errors import InputError
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.core.test_changes_between_runs import LATEST, with_caption_files
from tests.support.files import snapshot
from tests.support.speech import parler_arguments, tiny_parler, write_clips
from tests.support.training import ADAPTER, checkpoint_names, metrics, train_in_process
from tests.support.watching import count_calls


def replace_weights(folder):
    (path,) = folder.glob("*.safetensors")
    tensors = load_file(path)
    tensors[min(tensors)] = tensors[min(tensors)] + 0.01
    save_file(tensors, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)


def replace_pictures(data):
    """Other pictures under the same names and captions."""
    for path in data.glob("*.png"):
        path.write_bytes(path.read_bytes() + b"other")


def swap(first, second):
    texts = first.read_text(), second.read_text()
    second.write_text(texts[0])
    first.write_text(texts[1])


def files_of(output):
    return {name: entry[0] for name, entry in snapshot(output).items() if name != ".lock"}


def forget(output, *records):
    """Make the manifests those of a release that did not keep these records."""
    for path in output.rglob("steadytrain.json"):
        manifest = json.loads(path.read_text())
        manifest["options"] = {key: value for key, value in manifest["options"].items() if key not in records}
        path.write_text(json.dumps(manifest))


@pytest.fixture
def begun(train, models, tmp_path):
    """Data, a base and the flags of a run on them that has made one step."""
    data, model = with_caption_files(tmp_path / "data", 4), shutil.copytree(models["lora"], tmp_path / "model")
    run = {"train_data_dir": data, "pretrained_model_name_or_path": model}
    run |= {"checkpointing_steps": 1, "checkpoints_total_limit": 1}
    train(max_train_steps=1, **run)
    return data, model, run


def test_latest_stops_on_another_base_or_other_data_before_a_model_loads(train, begun, tmp_path, monkeypatch):
    data, model, run = begun
    before, loads = files_of(tmp_path / "out"), count_calls(monkeypatch, PretrainedPipeline, "load")
    for role in ("unet", "vae", "text_encoder"):
        replace_weights((other := shutil.copytree(model, tmp_path / role)) / role)
        with pytest.raises(InputError, match=rf"another base model \(the weights of its {role}\).*checkpoint-1"):
            train(**run | LATEST | {"pretrained_model_name_or_path": other})
    replace_pictures(data)
    with pytest.raises(InputError, match=r"other data \(the images\).*--output_dir"):
        train(**run | LATEST)
    assert (files_of(tmp_path / "out"), loads) == (before, [])

    shutil.rmtree(tmp_path / "out/checkpoint-1")  # the run would now start again, with the flags of its result
    with pytest.raises(InputError, match=r"other data \(the images\).*--output_dir\.$"):
        train(**run | LATEST)


def test_a_named_checkpoint_is_carried_over_and_the_first_runs_are_never_pruned(train, begun, tmp_path, capsys):
    data, model, run = begun
    replace_pictures(data)
    replace_weights(model / "unet")

    train(**run, resume_from_checkpoint=tmp_path / "out/checkpoint-1")
    output = train(**run | LATEST, max_train_steps=3)

    assert checkpoint_names(output) == {"checkpoint-1", "checkpoint-3"}
    assert capsys.readouterr().out.count("The base model has changed since step 1: the weights of its unet.") == 1


EDITS = {
    "the file names": lambda data: [path.rename(data / f"a{path.name}") for path in data.glob("picture-*")],
    "the captions": lambda data: (data / "picture-1.txt").write_text("another"),
    "the images": lambda data: shutil.copy(data / "picture-0.png", data / "picture-1.png"),
    "the order or pairing of its rows": lambda data: swap(data / "picture-0.txt", data / "picture-1.txt"),
    None: lambda data: [path.touch() for path in data.parent.rglob("*.*")],
}


def test_mended_data_resumes_with_a_line_but_not_once_the_run_is_finished(train, begun, tmp_path, capsys):
    data, _, run = begun
    for number, (part, edit) in enumerate(EDITS.items()):
        edit(copy := shutil.copytree(data, tmp_path / f"copy-{number}"))
        edited = run | LATEST | {"train_data_dir": copy, "dry_run": True}
        train(**edited)
        lines = [line for line in capsys.readouterr().out.splitlines() if "changed" in line]
        assert lines == ([f"  The data has changed since step 1: {part}."] if part else [])
        if part:
            with pytest.raises(InputError, match=rf"is finished.* the data \({part}\)"):
                train(**edited, max_train_steps=1)


@pytest.mark.parametrize(
    ("before", "now", "same"),
    [
        (range(5), range(500), True),
        (range(500), range(3), True),
        (range(5), range(1, 6), True),
        (range(20_000), range(100_000), True),
        (range(20_000), range(5000, 5500), True),
        (range(5), range(4, 9), False),
        (range(5000), range(5000, 10_000), False),
    ],
)
def test_a_set_that_grew_or_shrank_is_told_from_another(before, now, same):
    digests = (
        digest_rows(len(rows), lambda index, rows=rows: str(rows[index]), rows.__getitem__) for rows in (before, now)
    )
    assert share_their_rows(*digests) == same


def test_an_older_checkpoint_is_judged_by_its_flags(train, begun, tmp_path):
    data, model, run = begun
    other, run = with_caption_files(tmp_path / "other", 3), run | LATEST | {"dry_run": True}
    forget(tmp_path / "out", "data_rows", "model_fingerprint")
    with pytest.raises(InputError, match="other data"):
        train(**run | {"train_data_dir": other})
    replace_weights((namesake := shutil.copytree(model, tmp_path / "elsewhere/model")) / "unet")
    with pytest.raises(InputError, match="another base model"):
        train(**run | {"pretrained_model_name_or_path": namesake})
    for path in data.glob("picture-0.*"):
        path.unlink()
    train(**run | {"pretrained_model_name_or_path": shutil.copytree(model, tmp_path / "renamed")})


def test_the_speech_trainer_resumes_unasked_only_the_same_run(tmp_path, capsys):
    clips, model = write_clips(tmp_path / "clips"), tiny_parler(tmp_path / "model")
    run = {"model_name_or_path": model, "train_dataset_name": clips, "output_dir": tmp_path / "out"}
    with pytest.raises(InputError, match="--init_lora needs --use_lora"):
        train_in_process("parler", parler_arguments(**run, max_steps=1, init_lora=tmp_path / "voice"))
    train_in_process("parler", parler_arguments(**run, max_steps=1))
    replace_weights(other := shutil.copytree(model, tmp_path / "other"))
    with pytest.raises(InputError, match="another base model"):
        train_in_process("parler", parler_arguments(**run | {"model_name_or_path": other}, max_steps=2))
    first, *others = sorted(clips.glob("*.wav"))
    shutil.copy(first, others[0])
    train_in_process("parler", parler_arguments(**run, max_steps=2))
    assert "The data has changed since step 1: the sound." in capsys.readouterr().out
    for path in others:
        shutil.copy(first, path)
    with pytest.raises(InputError, match="other data"):
        train_in_process("parler", parler_arguments(**run, max_steps=3))


def test_a_finished_runs_files_stay_as_they_are(train, pictures, tmp_path):
    run = {"eval_data_dir": with_caption_files(tmp_path / "held-out", 2), "keep_best": True, "checkpointing_steps": 2}
    run |= {"train_batch_size": 32}  # so that an evaluation is one pass
    before = files_of(output := train(**run))

    train(**run | LATEST | {"mixed_precision": "bf16"})
    train(**run | LATEST | {"eval_data_dir": pictures})
    with pytest.raises(InputError, match=r"is finished.* although it changes --snr_gamma\."):
        train(**run | LATEST | {"snr_gamma": 5})

    assert files_of(output) == before


def test_init_lora_must_be_what_the_run_began_from(train, tmp_path):
    start, missing = train(name="start", max_train_steps=1), tmp_path / "missing"
    output, dry = train(init_lora=start, max_train_steps=1), LATEST | {"dry_run": True}
    for name, init_lora in (("start", output), ("start", missing), ("out", output), ("out", missing)):
        with pytest.raises(InputError, match=r"--init_lora .* is not what the run .* began from"):
            train(name=name, init_lora=init_lora, **dry)

    train(init_lora=(moved := start.rename(tmp_path / "moved")) / ADAPTER, **dry)
    train(init_lora=start, **dry)
    moved.rename(start)
    shutil.copy(output / ADAPTER, start)
    with pytest.raises(InputError, match="another file at that place"):
        train(init_lora=start, **dry)


def test_a_controlnet_to_start_from_is_not_ignored_beside_latest(train):
    output = train("controlnet", max_train_steps=1)

    with pytest.raises(InputError, match="the weights of its controlnet"):
        train("controlnet", controlnet_model_name_or_path=shutil.copytree(output, f"{output}-copy"), **LATEST)


def test_a_disk_without_room_for_the_last_checkpoint_still_gets_the_result(train, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    output = train(checkpointing_steps=2)

    assert list(metrics(output)) == [1, 2]
    assert OutputFolder(output).result().step == 2
    assert "The result is saved, but a longer run cannot continue" in capsys.readouterr().err


def test_what_a_kill_left_half_written_is_cleared(tmp_path):
    left = [tmp_path / place / f".{'a1' * 16}.partial" for place in ("", "samples", "samples/step-000001", "kohya")]
    for path in (*left, mine := tmp_path / "download.partial"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (exporting := tmp_path / f".{'b2' * 16}.partial").mkdir()  # `export --merge` may be at work in it
    with OutputFolder(tmp_path).locked():
        assert set(tmp_path.rglob("*.partial")) == {mine, exporting}
