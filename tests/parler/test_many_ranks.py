"""The Parler trainer on two real processes."""

import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from steadytrain.core.loop.run import Run
from steadytrain.parler.modeling.codec import AudioCodec
from tests.support.processes import deepspeed
from tests.support.speech import column_of, parler_arguments, tiny_parler, train_parler, write_clips


def announce_encoding_and_die_at_the_third_update():
    encode, update = AudioCodec.encode, Run.update

    def announcing(codec, waveforms):
        os.write(1, f"<rank {os.environ['RANK']} encodes>".encode() * len(waveforms))
        return encode(codec, waveforms)

    AudioCodec.encode = announcing
    Run.update = lambda run: os.kill(os.getpid(), signal.SIGKILL) if run.step == 2 else update(run)


@pytest.mark.slow
@pytest.mark.parametrize("trained", [{}, {"use_lora": True}], ids=["whole", "lora"])
@pytest.mark.parametrize("backend", ["ddp", "deepspeed"])
def test_two_ranks_share_the_encoding_resume_and_match_one(backend, trained, device, start, tmp_path):
    clips = write_clips(tmp_path / "clips", count=8)
    (clips / "clip06.wav").write_bytes(b"not sound")  # which the second rank finds
    flags = trained | {
        "model_name_or_path": tiny_parler(tmp_path / "model"),
        "train_dataset_name": clips,
        "eval_split_name": "train",
        "skip_bad_samples": True,
        "max_steps": 4,
        "save_steps": 2,
        "gradient_accumulation_steps": 3,  # an epoch's second step has one clip, and leaves a rank none
        "adam_epsilon": 1e-5,  # or Adam blows up the rounding in gradients of zero
        "do_train": True,
        "do_eval": True,
        "per_device_eval_batch_size": 2,
        "predict_with_generate": True,
        "max_length": 12,
        "asr_model_name_or_path": tmp_path / "absent",
        "compute_clap_similarity_metric": False,
        "compute_noise_level_metric": False,
    }
    arguments = parler_arguments(**flags, per_device_train_batch_size=1, output_dir=tmp_path / "two")
    environment = deepspeed(device) if backend == "deepspeed" else {}

    killed = start(
        "parler", arguments, ranks=2, environment=environment, prelude=announce_encoding_and_die_at_the_third_update
    )
    assert -signal.SIGKILL in killed.exit_codes(), killed.output
    assert [killed.output.count(f"<rank {rank} encodes>") for rank in (0, 1)] == [4, 3]
    assert "unreadable (1)" in killed.output
    start("parler", arguments, ranks=2, environment=environment).succeed()

    one = train_parler(**flags, output_dir=tmp_path / "one")
    two = [json.loads(line) for line in (tmp_path / "two/metrics.jsonl").read_text().splitlines()]
    for name in ("loss", "eval_loss", "grad_norm", "lr"):
        assert column_of(two, name) == pytest.approx(column_of(one, name), rel=1e-4)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert len(list((tmp_path / "two/samples/step-000004").glob("*.wav"))) == 7
