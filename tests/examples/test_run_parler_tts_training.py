import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers.models.t5.modeling_t5 import T5Stack

from steadytrain.core.errors import InputError, NumericalError, Stopped
from steadytrain.core.loop import stopping as time_limit
from steadytrain.core.loop.run import Run
from steadytrain.parler import ParlerTTS
from steadytrain.parler.data.prepared import PreparedClips
from steadytrain.parler.modeling.delay_pattern import undelay_codes
from steadytrain.parler.modeling.generation import IncrementalDecoder
from steadytrain.parler.modeling.tokenizer import pad_token_rows
from steadytrain.parler.training.weights import ParlerWeights
from tests.support.speech import GOLDEN, column_of, spoil_tensor, tiny_parler, train_parler, write_clips
from tests.support.training import metrics
from tests.support.watching import count_calls


@pytest.fixture
def train(tmp_path, tmp_path_factory):
    """Train into tmp_path/`name`, by default the "v1" model without dropout, on eight clips."""
    model, clips = tiny_parler(tmp_path / "model"), write_clips(tmp_path / "clips")
    usual = {"model_name_or_path": model, "train_dataset_name": clips, "save_to_disk": tmp_path / "prepared"}
    usual["temporary_save_to_disk"] = tmp_path_factory.getbasetemp()  # the clips are encoded once for all tests
    return lambda name="out", *arguments, **flags: train_parler(*arguments, **usual | flags, output_dir=tmp_path / name)


@pytest.fixture
def held_out(tmp_path):
    absent = tmp_path / "no-judge"
    return {
        "do_train": True,
        "do_eval": True,
        "eval_dataset_name": write_clips(tmp_path / "held-out", count=3, seconds=0.12),
        "asr_model_name_or_path": absent,
        "clap_model_name_or_path": absent,
        "compute_noise_level_metric": False,
        "max_length": 14,
    }


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def changed_tensors(folder, base=GOLDEN / "v1"):
    before, after = weights_in(base), weights_in(folder)
    assert after.keys() == before.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def prepared(tmp_path, split="train"):
    return PreparedClips(list((tmp_path / "prepared").glob(f"{split}-*.arrow")))


def whole_batch(clips):
    rows = range(len(clips))
    prompts = [clips.tokens("prompt_input_ids", row) for row in rows]
    longest = max(map(len, prompts))
    return (
        *pad_token_rows([clips.tokens("input_ids", row) for row in rows], 0, "right"),
        *pad_token_rows(prompts, 0, "left", longest + longest % 2),
        torch.nn.utils.rnn.pad_sequence([clips.labels(row) for row in rows], batch_first=True, padding_value=-100),
    )


@pytest.mark.parametrize("layout", ["v1", "rope_gqa"])
def test_model_data_and_output_folder_are_enough_even_for_less_data_than_a_step(layout, tmp_path, device):
    clips, out = write_clips(tmp_path / "clips", count=3), tmp_path / "out"
    rows = train_parler(
        f"--model_name_or_path={GOLDEN / layout}", f"--train_dataset_name={clips}", f"--output_dir={out}"
    )

    assert column_of(rows, "step") == [1, 2, 3]
    assert {"loss", "lr", "grad_norm", "seconds"} <= rows[0].keys()
    unchanged = weights_in(out).keys() - changed_tensors(out, GOLDEN / layout)
    assert unchanged == {name for name in weights_in(out) if "audio_encoder" in name or "embed_positions" in name}
    assert ParlerTTS.from_pretrained(out).speak("Hello.", "A man.", max_length=12).ndim == 1


def test_all_the_epochs_that_were_asked_for_are_run(train):
    rows = train(num_train_epochs=4, per_device_train_batch_size=1, gradient_accumulation_steps=5, warmup_ratio=0.25)
    assert column_of(rows, "epoch") == [0.625, 1, 1.625, 2, 2.625, 3, 3.625, 4]
    assert column_of(rows, "lr") == pytest.approx([0, 5e-4, *(1e-3 * left / 6 for left in range(6, 0, -1))])


def test_the_loss_is_the_mean_over_the_steps_real_targets_however_the_step_is_split(train, tmp_path):
    runs = [
        train(
            f"by-{size}",
            "--codebook_weights",
            *"311111112",
            per_device_train_batch_size=size,
            gradient_accumulation_steps=8 // size,
            max_steps=2,
        )
        for size in (8, 2, 1)
    ]
    model = ParlerTTS.from_pretrained(tmp_path / "model")
    model.config.decoder.codebook_weights = [3, 1, 1, 1, 1, 1, 1, 1, 2]
    clips = prepared(tmp_path)
    loss = model(*whole_batch(clips), loss_reduction="sum").loss / (clips.label_steps() - 9 + 1).sum()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([tensor.grad for tensor in model.parameters() if tensor.grad is not None])

    for rows in runs:
        assert (rows[0]["loss"], rows[0]["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        assert rows[1]["loss"] == pytest.approx(runs[0][1]["loss"], rel=1e-5)


@pytest.mark.parametrize("cached", [True, False])
def test_a_frozen_text_encoder_has_no_dropout_and_reads_each_description_once(cached, train, tmp_path, monkeypatch):
    plain = train("plain", freeze_text_encoder=True, num_train_epochs=2)
    noisy = tiny_parler(tmp_path / "noisy", dropout=0.5)
    config = json.loads((noisy / "config.json").read_text())
    (noisy / "config.json").write_text(json.dumps(config | {"decoder": config["decoder"] | {"dropout": 0.0}}))
    if not cached:
        monkeypatch.setattr("steadytrain.parler.training.inputs.DESCRIPTION_CACHE_BYTES", 1000)

    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module))):
        rows = train(model_name_or_path=noisy, freeze_text_encoder=True, num_train_epochs=2)
    assert column_of(rows) == pytest.approx(column_of(plain), rel=1e-5)
    assert calls.count(T5Stack) == (3 if cached else 8)
    assert not any(name.startswith("text_encoder") for name in changed_tensors(tmp_path / "out"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_follows_float32_with_the_prompt_in_cross_attention(dtype, train, tmp_path, device):
    flags = {"model_name_or_path": tiny_parler(tmp_path / "rope", "rope_gqa"), "max_steps": 2, "learning_rate": 1e-5}
    assert column_of(train(dtype=dtype, **flags)) == pytest.approx(column_of(train("exact", **flags)), rel=5e-3)
    assert {tensor.dtype for tensor in weights_in(tmp_path / "out").values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"group_by_length": True},
        {"use_lora": True, "lora_dropout": 0.1, "dtype": "float16", "gradient_checkpointing": True},
    ],
    ids=["whole", "lora"],
)
def test_a_stopped_run_resumes_exactly_and_evaluation_changes_nothing(flags, train, held_out, tmp_path, monkeypatch):
    flags = flags | {"model_name_or_path": tiny_parler(tmp_path / "noisy", dropout=0.1), "max_steps": 6}
    unbroken = train("unbroken", **flags)

    update = Run.update

    def update_then_signal(run):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        update(run)

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with monkeypatch.context() as patch:
        patch.setattr(Run, "update", update_then_signal)
        with pytest.raises(Stopped):
            train(**flags)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert ParlerTTS.from_pretrained(tmp_path / "out/checkpoint-3").speak("Hi.", "A man.", max_length=12).ndim == 1

    resumed = train(**flags, **held_out, predict_with_generate=True)  # like parler-tts, it resumes without being told
    assert column_of(resumed) == column_of(unbroken)
    assert not changed_tensors(tmp_path / "out", tmp_path / "unbroken")


def test_what_a_second_run_does_with_the_output_folder(train, tmp_path):
    first = train(max_steps=3, save_steps=1, save_total_limit=2)
    assert sorted(path.name for path in (tmp_path / "out").glob("*checkpoint*")) == ["checkpoint-2", "checkpoint-3"]
    assert train(max_steps=3) == first
    assert column_of(train(max_steps=1, overwrite_output_dir=True), "step") == [1]


@pytest.mark.parametrize("weights", ["model.safetensors", "model.safetensors.index.json"])
def test_a_model_in_the_output_folder_is_neither_replaced_nor_shadowed(weights, train, tmp_path):
    other = tiny_parler(tmp_path / "other")
    (other / "model.safetensors").rename(other / weights)
    with pytest.raises(InputError, match=r"holds a model.*--overwrite_output_dir"):
        train("other")
    with pytest.raises(InputError, match="--output_dir is the folder of --model_name_or_path"):
        train("other", model_name_or_path=f"{other}/", overwrite_output_dir=True)


def test_a_base_among_the_best_weights_of_the_output_folder_stays_there(train, tmp_path):
    base = tiny_parler(tmp_path / "out/best")
    with pytest.raises(InputError, match=r"--model_name_or_path .* lies where this run writes"):
        train(model_name_or_path=base)
    assert (base / "model.safetensors").is_file()


def test_a_finished_run_can_be_extended(train, tmp_path):
    first = train(max_steps=3)
    assert (tmp_path / "out/checkpoint-3").is_dir()
    longer = train(max_steps=4)
    assert (longer[:3], column_of(longer, "step")) == (first, [1, 2, 3, 4])


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_resumes_only_on_the_model_that_it_was_trained_on(use_dora, train, tmp_path, monkeypatch):
    flags = {"use_lora": True, "use_dora": use_dora, "learning_rate": 5e-5, "save_steps": 1}
    train(max_steps=1, **flags)
    checkpoint = shutil.copytree(tmp_path / "out/checkpoint-1", tmp_path / "elsewhere/checkpoint-1")
    with pytest.raises(InputError, match="already merged"):
        train(max_steps=2, model_name_or_path=checkpoint, resume_from_checkpoint=checkpoint, **flags)

    merged = ParlerWeights.merged  # as a machine that rounds otherwise would compute it
    monkeypatch.setattr(ParlerWeights, "merged", lambda *given: {k: v * (1 + 1e-6) for k, v in merged(*given).items()})
    assert column_of(train(max_steps=2, **flags), "step") == [1, 2]


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_evaluation_scores_the_named_model_and_leaves_a_runs_records_alone(
    overwrite, train, held_out, tmp_path, capsys
):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("[!.]*") if path.is_file()}

    at_start, at_end = column_of(train(**held_out, max_steps=2, save_steps=1, eval_on_start=True), "eval_loss")
    before = files()
    for number, (model, loss) in enumerate([("model", at_start), ("out", at_end)], 1):
        train(**held_out | {"do_train": None}, model_name_or_path=tmp_path / model, overwrite_output_dir=overwrite)
        assert metrics(tmp_path / f"out/evaluation-{number}", "eval_loss") == {0: pytest.approx(loss)}
        assert f"evaluation-{number}" in capsys.readouterr().out
    assert files().items() >= before.items()


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"freeze_text_encoder": True}, "its text_encoder.* --freeze_text_encoder"),
        ({"use_lora": True}, {"use_lora": "false"}, "trained with --use_lora"),
        ({}, {"use_lora": True}, "no adapter file"),
    ],
)
def test_a_checkpoint_of_another_kind_of_run_is_refused(before, after, message, train):
    train(max_steps=1, save_steps=1, **before)
    with pytest.raises(InputError, match=message):
        train(max_steps=2, **after)


def test_a_checkpoint_that_parler_tts_wrote_resumes(train, tmp_path):
    theirs = tmp_path / "out/checkpoint-2-epoch-1"
    shutil.copytree(GOLDEN / "written_by_parler_tts" / theirs.name, theirs)
    (theirs / "random_states_0.pkl").touch()
    flags = {
        "train_dataset_name": None,
        "save_to_disk": GOLDEN / "written_by_parler_tts/prepared",
        "freeze_text_encoder": True,
    }
    rows = train(**flags, per_device_train_batch_size=8, max_steps=4, save_steps=3, adam_beta1=0.999999, weight_decay=0)

    # parler-tts logged 3.0851 at step 3, having divided by all slots of the padded batch.
    steps = PreparedClips(list((flags["save_to_disk"] / "train").glob("*.arrow"))).label_steps()
    assert (rows[0]["step"], rows[0]["lr"]) == (3, pytest.approx(5e-4))
    assert rows[0]["loss"] * (steps - 8).sum() / (8 * steps.max()) == pytest.approx(3.0851, abs=1e-4)

    def moments(folder):  # with that beta, a step leaves them as they were
        states = torch.load(folder / "optimizer.bin", weights_only=True)["state"]
        return {place: state["exp_avg"] for place, state in states.items()}

    their_names = [
        name
        for name in torch.load(theirs / "pytorch_model.bin", weights_only=True)
        if "encoder.embed_tokens" not in name
    ]
    our_names = json.loads((tmp_path / "out/checkpoint-3/steadytrain.json").read_text())["parameters"]
    torch.testing.assert_close(
        {our_names[place]: value for place, value in moments(tmp_path / "out/checkpoint-3").items()},
        {f"parler.{their_names[place]}": value for place, value in moments(theirs).items()},
    )


@pytest.mark.parametrize(
    "flags", [{}, {"use_dora": True, "lora_alpha": 8, "lora_layers": "q_proj,fc1"}], ids=["lora", "dora"]
)
def test_the_merged_model_is_the_one_that_was_trained(flags, train, held_out, tmp_path):
    rows = train(use_lora=True, rank=4, learning_rate=1e-2, max_steps=3, eval_on_start=True, **held_out, **flags)

    before, after = column_of(rows, "eval_loss")
    merged = ParlerTTS.from_pretrained(tmp_path / "out")(*whole_batch(prepared(tmp_path, "eval"))).loss.item()
    assert merged == pytest.approx(after, rel=1e-5)
    assert after < before - 0.02
    assert len(changed_tensors(tmp_path / "out")) == 2 * (3 if flags else 10)
    assert (tmp_path / "out/pytorch_lora_weights.safetensors").stat().st_size < 50_000


@pytest.mark.parametrize("flags", [{"dtype": "bfloat16"}, {"quantize_base": "nf4"}], ids=["bf16", "nf4"])
def test_a_rounded_base_does_not_round_the_merged_model(flags, train, tmp_path):
    if "quantize_base" in flags:
        pytest.importorskip("bitsandbytes")
    train(use_lora=True, learning_rate=0, max_steps=1, **flags)
    assert not changed_tensors(tmp_path / "out")


def test_evaluation_saves_speech_and_outlives_judges_that_cannot_load(train, held_out, tmp_path, capsys):
    rows = train(
        **held_out,
        max_steps=5,
        eval_steps=2,
        eval_generation_steps=4,
        predict_with_generate=True,
        report_to="tensorboard",
    )

    assert [row["step"] for row in rows if "eval_loss" in row] == [2, 4, 5]
    assert sorted(path.name for path in (tmp_path / "out/samples").iterdir()) == ["step-000004", "step-000005"]
    folder = tmp_path / "out/samples/step-000005"
    listed = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    assert [row["prompt"] for row in listed] == ["one", "two quick", "three lazy dogs"]
    assert {soundfile.info(folder / row["file_name"]).samplerate for row in listed} == {44_100}
    warnings = capsys.readouterr().err
    assert warnings.count("WER (--asr_model_name_or_path) is skipped") == warnings.count("CLAP (") == 1
    tags = EventAccumulator(str(tmp_path / "out/logs/parler-speech")).Reload().Tags()
    assert len(tags["audio"]) == 3
    assert {"eval/loss", "codebook_eval/codebook_8_loss"} <= set(tags["scalars"])

    again = train(
        "again", **held_out | {"do_train": None}, model_name_or_path=tmp_path / "out", per_device_eval_batch_size=1
    )
    assert column_of(again, "eval_loss") == pytest.approx(column_of(rows, "eval_loss")[-1:], rel=1e-5)
    assert not (tmp_path / "again/model.safetensors").exists()


def test_a_model_comes_from_the_hub_and_the_result_goes_back_whole(train, hub, tmp_path, monkeypatch):
    hub.host("someone/voice", tiny_parler(tmp_path / "other", "rope_gqa"))
    hub.host("someone/voice", tmp_path / "model", "v2")
    flags = {"model_name_or_path": "someone/voice", "model_revision": "v2", "cache_dir": tmp_path / "cache"}
    train(**flags, max_steps=1, save_steps=1, push_to_hub=True, token="hf_secret")

    files = hub.uploads["me/out"]
    assert {"README.md", "model.safetensors", "spiece.model", "description_tokenizer/spiece.model"} <= files.keys()
    assert json.loads(files["config.json"])["decoder"]["num_codebooks"] == 9
    assert not any("checkpoint" in name for name in files)
    assert hub.tokens == {"hf_secret"}
    assert b"description='A man talks fast.'" in files["README.md"]  # that of the most clips
    assert not any(b"hf_secret" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file())
    assert not any(str(tmp_path).encode() in content for content in files.values())
    assert hub.private == {"me/out"}
    monkeypatch.chdir(tmp_path)
    exec(files["README.md"].decode().partition("```python\n")[2].partition("```")[0], {})
    assert soundfile.info("hello.wav").frames


def test_preprocessing_only(train, tmp_path):
    assert train(preprocessing_only=True) == []
    assert len(prepared(tmp_path)) == 8


def test_a_non_finite_loss_stops_the_run_and_names_the_layer_and_the_clips(train, tmp_path):
    tensors = weights_in(GOLDEN / "v1")
    tensors["decoder.model.decoder.layers.1.fc1.weight"] = tensors["decoder.model.decoder.layers.1.fc1.weight"] * 1e6
    save_file(tensors, tmp_path / "model/model.safetensors")
    with pytest.raises(NumericalError, match=r"(?s)clip0\d\.wav.*layers\.1\.fc1.*--dtype"):
        train(dtype="float16")
    assert not (tmp_path / "out/model.safetensors").exists()


def test_a_non_finite_frozen_text_encoder_is_named(train, tmp_path):
    spoil_tensor(tmp_path / "model", "text_encoder.encoder.final_layer_norm.weight")
    with pytest.raises(NumericalError, match=r"text_encoder\.encoder\.final_layer_norm"):
        train(freeze_text_encoder=True, per_device_train_batch_size=8)


def test_speech_that_fails_costs_only_a_warning(train, held_out, tmp_path, capsys, monkeypatch):
    next_logits = IncrementalDecoder.next_logits
    monkeypatch.setattr(IncrementalDecoder, "next_logits", lambda *given: next_logits(*given) * torch.nan)
    rows = train(**held_out, max_steps=2, eval_steps=1, predict_with_generate=True)
    assert len(column_of(rows, "eval_loss")) == 2
    assert capsys.readouterr().err.count("logits are NaN") == 2
    assert not (tmp_path / "out/samples").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"codebook_weights": 1}, "1 values, but the model has 9"),
        ({"pad_token_id": 3}, "--pad_token_id must lie between 64 and 72"),
        ({"decoder_start_token_id": 64}, "would start with its end token"),
        ({"torch_compile_backend": "fast"}, "--torch_compile_backend must be one of"),
        ({"model_name_or_path": GOLDEN / "v1_old_spelling"}, "--prompt_tokenizer_name"),
    ],
)
def test_flags_that_do_not_fit_the_model_are_refused_before_it_is_built(flags, message, train, monkeypatch):
    monkeypatch.delattr(ParlerTTS, "from_tensors")
    with pytest.raises(InputError, match=message):
        train(**flags)


@pytest.mark.slow
def test_a_tiny_model_learns_a_few_clips_by_heart(train, tmp_path):
    few = write_clips(tmp_path / "few", count=3, seconds=0.08, spread=0.02)
    rows = train(
        train_dataset_name=few,
        per_device_train_batch_size=3,
        max_steps=150,
        learning_rate=1e-2,
        freeze_text_encoder=True,
    )
    assert rows[-1]["loss"] < 0.05

    clips = prepared(tmp_path)
    input_ids, mask, prompt, prompt_mask, _ = whole_batch(clips)
    speech = ParlerTTS.from_pretrained(tmp_path / "out").generate(
        input_ids,
        mask,
        prompt_input_ids=prompt,
        prompt_attention_mask=prompt_mask,
        do_sample=False,
        return_dict_in_generate=True,
    )
    for row, frames in enumerate(clips.label_steps() - 9):
        assert torch.equal(speech.codes[row, :, :frames], undelay_codes(clips.labels(row).T, frames))
        assert speech.audios_length[row] == frames * 512


def test_the_time_limit_cuts_generation_short_and_saves(train, held_out, tmp_path, monkeypatch):
    spoken = count_calls(monkeypatch, ParlerTTS, "generate")
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: 60.0 * len(spoken)))
    speaking = {"eval_steps": 2, "predict_with_generate": True, "per_device_eval_batch_size": 1}

    rows = train(max_train_minutes=2.9, **speaking, **held_out)

    assert (len(spoken), column_of(rows, "step")) == (2, [1, 2])
    assert (tmp_path / "out" / "checkpoint-2").is_dir()
    assert max(column_of(train(max_train_minutes=2.9, **speaking, **held_out), "step")) == 4


@pytest.mark.slow
def test_base_lora_acts_in_the_loss_and_not_in_the_speech_or_the_result(train, held_out, tmp_path):
    train("helper", use_lora=True, max_steps=1, learning_rate=0.5)
    run = held_out | {"use_lora": True, "max_steps": 1, "learning_rate": 1e-12, "predict_with_generate": True}
    train("plain", **run)
    train(base_lora=tmp_path / "helper", **run)

    plain, output = tmp_path / "plain", tmp_path / "out"
    for column in ("loss", "eval_loss"):
        assert metrics(output, column)[1] != pytest.approx(metrics(plain, column)[1], rel=1e-3)
    torch.testing.assert_close(weights_in(output), weights_in(plain))
    speech = (soundfile.read(folder / "samples/step-000001/0000.wav")[0] for folder in (output, plain))
    torch.testing.assert_close(*speech)
