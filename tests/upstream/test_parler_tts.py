"""parler-tts's own model and our trainer, from the same files, under the reporter's compiler settings."""

import math
import os
import re
from pathlib import Path

import pytest
from torch._dynamo.utils import counters

from tests.support.speech import GOLDEN, TEXT_INPUTS, column_of, train_parler, write_clips
from tests.support.training import ROOT, run_command

MODEL = GOLDEN / "rope_gqa"  # parler-tts builds the other one's codec at full size
FORWARD_PASS = """
import sys
from accelerate import Accelerator
from parler_tts import ParlerTTSForConditionalGeneration
from safetensors.torch import load_file
folder, *names = sys.argv[1:]
model = ParlerTTSForConditionalGeneration.from_pretrained(folder).train()
model.gradient_checkpointing_enable()
model.text_encoder.requires_grad_(False)
accelerator, batch = Accelerator(), load_file(folder + "/expected.safetensors")
accelerator.prepare(model)(**{name: batch[name].to(accelerator.device) for name in names})
"""


@pytest.mark.skipif(not os.environ.get("PARLER"), reason="name an environment that has parler-tts: PARLER=folder")
def test_logger_not_supported_for_non_export_cases(device, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "aot_eager")
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "True")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = ROOT / Path(os.environ["PARLER"]).expanduser() / "bin/python"
    counters.clear()

    ours = train_parler(
        model_name_or_path=MODEL,
        train_dataset_name=write_clips(tmp_path / "clips"),
        output_dir=tmp_path / "out",
        freeze_text_encoder=True,
        gradient_checkpointing=True,
        max_steps=2,
    )
    upstream = run_command([python, "-c", FORWARD_PASS, MODEL, *TEXT_INPUTS, "labels"], expect=1, cwd=tmp_path).stdout

    assert re.search(r"Logger.* not supported for non-export cases", upstream), upstream
    assert "modeling_parler_tts.py" in upstream.rpartition("from user code")[2], upstream
    assert counters["stats"]["unique_graphs"] == 1
    assert math.isfinite(column_of(ours)[-1])
