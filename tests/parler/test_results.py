"""What a run leaves: a dry run's clips, the best weights, adapter-only checkpoints, and a voice that speaks."""

import errno
import json
import shutil

import pytest
import soundfile
import torch
from safetensors.torch import load_file

from steadytrain.__main__ import main
from steadytrain.core.checkpoints.format import open_checkpoint
from steadytrain.core.errors import InputError
from steadytrain.parler import ParlerTTS
from steadytrain.parler.modeling.pieces import LONGEST_PIECE_BYTES, split_for_speech
from tests.support.speech import GOLDEN, chirp, column_of, read_recording, tiny_parler, train_parler, write_clips

ADAPTER = {"use_lora": True, "rank": 2, "lora_alpha": 6, "learning_rate": 0.05, "max_steps": 2, "save_steps": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    places = {"model_name_or_path": tiny_parler(folder / "base"), "cache_dir": folder / "cache"}
    return places | {"train_dataset_name": write_clips(folder / "clips", count=7, spread=0.005)}


@pytest.fixture(scope="module")
def adapted(run, tmp_path_factory):
    output = tmp_path_factory.mktemp("adapted")
    train_parler(**run, **ADAPTER, use_dora=True, adapter_only_checkpoints=True, output_dir=output)
    return output


def assert_same_weights(folder, other):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, other)), rtol=0, atol=0)


def test_a_dry_run_writes_what_the_model_would_get_and_trains_nothing(run, tmp_path, capsys):
    assert not train_parler(**run, output_dir=tmp_path, dry_run=True, eval_fraction=0.3)

    assert [path.name for path in tmp_path.glob("[!.]*")] == ["samples"]
    rows = [json.loads(line) for line in (tmp_path / "samples/dry-run/metadata.jsonl").read_text().splitlines()]
    assert f"Holding out {7 - len(rows)} clip" in capsys.readouterr().out
    codec = ParlerTTS.from_pretrained(run["model_name_or_path"]).codec
    (codes,) = codec.encode([torch.from_numpy(read_recording(rows[0]["clip"], 1).at_rate(codec.sampling_rate))])
    written, _ = soundfile.read(tmp_path / "samples/dry-run" / rows[0]["file_name"])
    assert written == pytest.approx(codec.decode(codes).numpy(), abs=1e-4)


def test_a_dry_run_on_a_full_disk_says_so(run, tmp_path, monkeypatch):
    def full(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("steadytrain.parler.training.dry_run.write_atomically", full)
    with pytest.raises(InputError, match="dry-run: No space left"):
        train_parler(**run, output_dir=tmp_path, dry_run=True)


@pytest.mark.slow
def test_the_best_weights_become_the_result_and_the_run_goes_on_from_the_last(run, tmp_path, capsys):
    flags = run | {"eval_fraction": 0.3, "eval_steps": 1, "save_steps": 1, "learning_rate": 0.3, "max_steps": 3}
    flags |= {"lr_scheduler_type": "constant", "load_best_model_at_end": True, "metric_for_best_model": "loss"}
    output = tmp_path / "out"
    losses = column_of(train_parler(**flags, output_dir=output), "eval_loss")

    best = losses.index(min(losses)) + 1
    assert best < 3
    assert_same_weights(output, output / f"checkpoint-{best}")
    assert open_checkpoint(output).step == 3
    assert not (output / "earlier-runs").exists()
    assert "Step 3: eval_loss" in capsys.readouterr().out
    assert column_of(train_parler(**flags, output_dir=output), "eval_loss") == losses
    assert "Step 3: eval_loss" not in capsys.readouterr().out  # it would be that of other weights

    longer = flags | {"max_steps": 4}
    extended, unbroken = (train_parler(**longer, output_dir=folder) for folder in (output, tmp_path / "unbroken"))
    assert column_of(extended, "eval_loss") == column_of(unbroken, "eval_loss")
    assert_same_weights(output, tmp_path / "unbroken")

    del longer["load_best_model_at_end"]  # which early stopping implies
    speaking = {"predict_with_generate": True, "eval_generation_steps": 9, "max_length": 12}
    speaking |= {"asr_model_name_or_path": tmp_path / "absent", "compute_clap_similarity_metric": False}
    speaking |= {"compute_noise_level_metric": False}
    stopped = train_parler(**longer, **speaking, output_dir=tmp_path / "early", early_stopping_patience=1)
    of_best, of_last = sorted(tmp_path.glob("early/samples/*/0000.wav"))
    assert of_best.parent.name == f"step-{len(column_of(stopped)) - 1:06}"
    assert of_best.read_bytes() != of_last.read_bytes()
    assert len(column_of(stopped)) < 4
    assert_same_weights(tmp_path / "early", output / f"checkpoint-{len(column_of(stopped)) - 1}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"metric_for_best_model": "wer"}, "--metric_for_best_model is not supported"),
        ({"greater_is_better": True}, "--greater_is_better is not supported"),
        ({"eval_dataset_name": "other"}, "--eval_dataset_name or --eval_fraction"),
        ({"eval_fraction": None, "keep_best": True}, "--keep_best goes by eval_loss"),
    ],
)
def test_what_cannot_choose_the_best_is_refused(run, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train_parler(**run | {"eval_fraction": 0.3, "load_best_model_at_end": True} | flags, output_dir=tmp_path)


def test_optim_chooses_the_8_bit_optimizer(run, tmp_path):
    for steps in (1, 2):
        train_parler(**run, output_dir=tmp_path, max_steps=steps, optim="adamw_bnb_8bit")
    state = torch.load(tmp_path / "checkpoint-2/optimizer.bin", weights_only=True)["state"][0]
    assert state["step"] == 2
    assert "exp_avg" not in state


def test_an_adapter_only_checkpoint_loads_over_its_base(run, adapted, capsys):
    checkpoint, base = adapted / "checkpoint-2", run["model_name_or_path"]
    assert not (checkpoint / "model.safetensors").exists()
    merged = ParlerTTS.from_pretrained(adapted).state_dict()
    assert any(not item.equal(merged[name]) for name, item in ParlerTTS.from_pretrained(base).state_dict().items())

    adapters = (checkpoint, adapted, adapted / "pytorch_lora_weights.safetensors")
    for name, adapter in [(checkpoint, None), *((base, adapter) for adapter in adapters)]:
        model = ParlerTTS.from_pretrained(name, adapter=adapter)
        torch.testing.assert_close(model.state_dict(), merged, rtol=0, atol=0)
        assert model.usual_description() == "A man talks fast."
    assert "warning" not in capsys.readouterr().err
    assert str(base) not in (adapted / "voice.json").read_text()


def test_it_resumes_exactly_and_only_on_that_base(run, adapted, tmp_path):
    shutil.copytree(adapted / "checkpoint-1", tmp_path / "checkpoint-1")
    flags = run | ADAPTER | {"use_dora": True, "output_dir": tmp_path}
    with pytest.raises(InputError, match="already merged"):
        train_parler(**flags | {"model_name_or_path": adapted}, resume_from_checkpoint="checkpoint-1")
    train_parler(**flags)
    assert_same_weights(tmp_path, adapted)


def test_it_is_evaluated_as_its_merged_model_is(run, adapted, tmp_path):
    checkpoint, flags = adapted / "checkpoint-2", run | {"do_eval": True, "eval_fraction": 0.3}
    with pytest.raises(InputError, match="--use_lora --init_lora"):
        train_parler(**flags | {"model_name_or_path": checkpoint}, output_dir=tmp_path / "a")
    apart = train_parler(**flags, use_lora=True, init_lora=checkpoint, output_dir=tmp_path / "a")
    merged = train_parler(**flags | {"model_name_or_path": adapted}, output_dir=tmp_path / "b")
    assert [row["step"] for row in apart] == [0]
    assert column_of(apart, "eval_loss") == pytest.approx(column_of(merged, "eval_loss"), rel=1e-4)


def test_a_wrong_base_is_named(adapted, tmp_path, capsys):
    checkpoint = shutil.copytree(adapted / "checkpoint-2", tmp_path / "copy")
    voice = json.loads((checkpoint / "voice.json").read_text())
    for base, message in [(tmp_path / "moved", "is lost"), (adapted, "has changed since")]:
        (checkpoint / "voice.json").write_text(json.dumps(voice | {"base": voice["base"] | {"name": str(base)}}))
        with pytest.raises(InputError, match=message):
            ParlerTTS.from_pretrained(checkpoint)
    with pytest.raises(InputError, match="does not fit this model"):
        ParlerTTS.from_pretrained(GOLDEN / "rope_gqa", adapter=checkpoint)
    ParlerTTS.from_pretrained(adapted, adapter=checkpoint)
    assert "may hold the adapter already" in capsys.readouterr().err


def test_the_command_speaks_with_the_trained_description(run, adapted, tmp_path, capsys):
    def spoken(*words):
        main(["speak", *map(str, words), "one two", "--max_length=20", f"--output={tmp_path / 'new/a.wav'}"])
        return soundfile.read(tmp_path / "new/a.wav")[0].tolist()

    usual = spoken(adapted)
    assert "'A man talks fast.'" in capsys.readouterr().out
    assert usual == spoken(adapted / "checkpoint-2", "--description=A man talks fast.")
    assert usual == spoken(run["model_name_or_path"], "--adapter", adapted)
    assert usual != spoken(adapted, "--seed=1")
    spoken(run["model_name_or_path"], "--temperature=0")
    assert "does not record the description" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
def test_the_command_replaces_only_its_own_speech(name, run, tmp_path, capsys):
    words = ["speak", str(run["model_name_or_path"]), "one", "--max_length=14", f"--output={tmp_path / name}"]
    soundfile.write(tmp_path / name, chirp(0, 1), 16_000)
    theirs = (tmp_path / name).read_bytes()
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == theirs
    main([*words, "--overwrite"])
    main(words)
    assert soundfile.info(tmp_path / name).samplerate == 44_100


def test_long_text_is_spoken_in_pieces_and_a_cut_is_reported(run, capsys):
    model, sentence = ParlerTTS.from_pretrained(run["model_name_or_path"]), "Hello " + "over the fox " * 12 + "there."
    endless = {"do_sample": False, "max_length": 14, "min_new_tokens": 14}
    one = model.speak(sentence, "A man.", **endless)
    assert capsys.readouterr().err.count("cut off at the length limit") == 1
    two = model.speak(f"{sentence} {sentence}", "A man.", **endless)
    assert two.tolist() == [*one, *[0] * round(0.3 * model.sampling_rate), *one]

    capsys.readouterr()
    logits, end = model.decoder.logits, model.config.decoder.eos_token_id
    model.decoder.logits = lambda states: logits(states).index_fill(-1, torch.tensor(end), 1e4)
    model.speak("one", "A man.", max_length=14, min_new_tokens=3)
    assert "cut off" not in capsys.readouterr().err


def test_text_breaks_at_sentences_then_at_commas_then_anywhere():
    sentence = "So then, as we had said\nbefore, " * 3 + "Mr. Smith paid $3.50."
    assert split_for_speech(f"{sentence} " * 3) == [" ".join(sentence.split() * count) for count in (2, 1)]
    assert {piece[-1] for piece in split_for_speech("one two three four five, " * 30)} == {","}
    for text in ("word " * 200, "x" * 600, "\u4f60\u597d\u3002" * 99):
        pieces = split_for_speech(text)
        assert "".join(pieces).replace(" ", "") == text.replace(" ", "")
        assert max(len(piece.encode()) for piece in pieces) <= LONGEST_PIECE_BYTES
