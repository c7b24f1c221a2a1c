"""parler-tts's own model and ours, from the same files, under the reporter's compiler settings."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.speech import GOLDEN, TEXT_INPUTS
from tests.support.training import ROOT, run_command

ONE_STEP = """
import sys, torch
from accelerate import Accelerator
from safetensors.torch import load_file
from {package} import {model} as Model
folder, *names = sys.argv[1:]
model, batch = Model.from_pretrained(folder).train(), load_file(folder + "/expected.safetensors")
model.gradient_checkpointing_enable()
model.text_encoder.requires_grad_(False)
accelerator = Accelerator()
loss = accelerator.prepare(model)(**{{name: batch[name].to(accelerator.device) for name in names}}).loss
accelerator.backward(loss)
print("finite loss:", bool(loss.isfinite()))
"""


def test_logger_not_supported_for_non_export_cases(device, tmp_path):
    if not os.environ.get("PARLER"):
        pytest.skip("name an environment that has parler-tts: make test-upstream PARLER=folder")
    launcher = {"ACCELERATE_DYNAMO_BACKEND": "aot_eager", "ACCELERATE_DYNAMO_USE_FULLGRAPH": "True"}
    settings = {"env": os.environ | launcher | {"PYTHONPATH": ""}, "cwd": tmp_path}

    def step(python, package, model, expect):
        program = ONE_STEP.format(package=package, model=model)
        return run_command([python, "-c", program, GOLDEN / "rope_gqa", *TEXT_INPUTS, "labels"], expect, **settings).stdout

    theirs = ROOT / Path(os.environ["PARLER"]).expanduser() / "bin/python"
    upstream = step(theirs, "parler_tts", "ParlerTTSForConditionalGeneration", expect=1)

    assert re.search(r"Logger.* not supported for non-export cases", upstream), upstream
    assert "modeling_parler_tts.py" in upstream.rpartition("from user code")[2], upstream
    assert "finite loss: True" in step(sys.executable, "steadytrain.parler", "ParlerTTS", expect=0)
