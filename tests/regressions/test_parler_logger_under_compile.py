"""parler-tts#149: "Logger not supported for non-export cases" under `accelerate launch --dynamo_use_fullgraph`.

The decoder there logs from its forward pass. Behind that lie a random branch and a loss that indexes by a mask.
"""

import shlex
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from steadytrain.parler import ParlerTTS
from steadytrain.parler.modeling.decoder import CodeDecoderStack
from tests.support.speech import (
    GOLDEN,
    TEXT_INPUTS,
    clip_rows,
    column_of,
    tiny_parler,
    train_parler,
    write_clips,
    write_speech_dataset,
)

REPORTED_COMMAND = """
--model_name_or_path {M} --feature_extractor_name {M} --description_tokenizer_name {M} --prompt_tokenizer_name {M}
--report_to wandb --overwrite_output_dir true --train_dataset_name {A} --train_metadata_dataset_name {B}
--train_dataset_config_name default --train_split_name train --eval_dataset_name {A} --eval_metadata_dataset_name {B}
--eval_dataset_config_name default --eval_split_name train --max_eval_samples 8 --per_device_eval_batch_size 8
--target_audio_column_name audio --description_column_name text_description --prompt_column_name text
--max_duration_in_seconds 20 --min_duration_in_seconds 2.0 --max_text_length 400 --preprocessing_num_workers 2
--do_train true --num_train_epochs 2 --gradient_accumulation_steps 18 --gradient_checkpointing true
--per_device_train_batch_size 2 --per_device_eval_batch_size 2 --learning_rate 0.0001 --adam_beta1 0.9 --adam_beta2 0.99
--weight_decay 0.01 --lr_scheduler_type constant_with_warmup --warmup_steps 50 --logging_steps 2
--freeze_text_encoder true --audio_encoder_per_device_batch_size 5 --dtype float16 --seed 456 --output_dir={O}
--temporary_save_to_disk {T} --save_to_disk {S} --dataloader_num_workers 2 --do_eval --predict_with_generate
--include_inputs_for_metrics --group_by_length true
"""


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


@pytest.fixture
def reported_run(tmp_path, monkeypatch):
    """Run the reporter's command. Only the judges, which would be downloaded, and the length of speech are set."""
    rows = clip_rows(6)
    clips = [{"audio": (index, 2.05 + 0.1 * index), "text": row["text"]} for index, row in enumerate(rows)]
    texts = [{"text": row["text"], "text_description": row["description"]} for row in rows]
    audio, metadata = (
        write_speech_dataset(tmp_path / "a", {"train": clips}),
        write_speech_dataset(tmp_path / "b", {"train": texts}),
    )
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))

    def run(backend: str, dropout: float = 0.1) -> list[dict]:
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", backend)
        monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "True")
        model = tiny_parler(tmp_path / f"model-{backend}", dropout=dropout)
        places = {
            "M": model,
            "A": audio,
            "B": metadata,
            "O": tmp_path / backend,
            "T": tmp_path / "t",
            "S": tmp_path / "s",
        }
        absent = tmp_path / "no-judge"
        return train_parler(
            *shlex.split(REPORTED_COMMAND.format_map({key: shlex.quote(str(path)) for key, path in places.items()})),
            *("--max_length=14", f"--cache_dir={tmp_path / 'cache'}", "--compute_noise_level_metric=false"),
            *(f"--asr_model_name_or_path={absent}", f"--clap_model_name_or_path={absent}"),
        )

    return run


def golden_batch(layout, device):
    expected = load_file(GOLDEN / layout / "expected.safetensors")
    return {name: expected[name].to(device) for name in [*TEXT_INPUTS, "labels"]}


def test_faulty_a_decoder_that_logs_cannot_be_compiled_whole(device, monkeypatch):
    logger, sound_forward = transformers.utils.logging.get_logger("transformers.decoder"), CodeDecoderStack.forward

    def forward_that_logs(self, *inputs):
        if self.gradient_checkpointing and self.training:
            logger.warning_once("The cache is switched off.")
        return sound_forward(self, *inputs)

    monkeypatch.setattr(CodeDecoderStack, "forward", forward_that_logs)
    model = ParlerTTS.from_pretrained(GOLDEN / "v1").to(device).train()
    model.gradient_checkpointing_enable()
    batch = golden_batch("v1", device)
    batch["description_states"] = torch.zeros(*batch["input_ids"].shape, 32, device=device)  # spares tracing T5
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"Logger.* not supported for non-export cases"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(**batch)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_fixed_the_reported_command_runs_as_one_graph_and_matches_eager(backend, device, reported_run, capsys):
    dropout = 0.0 if backend == "inductor" or device == "cuda" else 0.1  # their kernels draw numbers of their own
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*None of the inputs have requires_grad")
        compiled, eager = reported_run(backend, dropout), reported_run("no", dropout)

    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert "wandb failed" not in capsys.readouterr().err
    assert len(column_of(compiled)) == len(column_of(compiled, "eval_loss")) == 2
    for name in ("loss", "eval_loss", "grad_norm"):
        assert column_of(compiled, name) == pytest.approx(column_of(eager, name), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["v1", "rope_gqa"])
def test_the_forward_pass_is_one_graph_with_a_trained_text_encoder_and_layerdrop(layout, device, tmp_path):
    model = ParlerTTS.from_pretrained(tiny_parler(tmp_path / "model", layout, dropout=0.1, layerdrop=0.1))
    model.to(device).train().gradient_checkpointing_enable()
    compiler = CompileCounter()
    with torch.autocast(device, torch.float16):
        loss = torch.compile(model, backend=compiler, fullgraph=True)(**golden_batch(layout, device)).loss
    assert loss.isfinite()
    assert compiler.frame_count == 1


@pytest.mark.slow
def test_lengths_vary_without_recompiling_and_checkpoints_pass_between_compiled_and_eager(
    device, tmp_path, monkeypatch
):
    flags = {
        "model_name_or_path": tiny_parler(tmp_path / "model", "rope_gqa"),
        "train_dataset_name": write_clips(tmp_path / "clips", count=13),  # an epoch ends with a batch of one
        "freeze_text_encoder": True,
        "max_steps": 16,
        "save_steps": 2,
    }
    eager = train_parler(**flags, output_dir=tmp_path / "eager")
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "True")
    start = tmp_path / "eager/checkpoint-2"
    compiled = train_parler(
        **flags, output_dir=tmp_path / "compiled", torch_compile_backend="eager", resume_from_checkpoint=start
    )
    assert counters["stats"]["unique_graphs"] == 2
    assert column_of(compiled) == pytest.approx(column_of(eager)[2:], rel=1e-4)

    back = train_parler(
        **flags, output_dir=tmp_path / "back", resume_from_checkpoint=tmp_path / "compiled/checkpoint-14"
    )
    assert column_of(back) == pytest.approx(column_of(eager)[14:], rel=1e-4)
