"""Reading overlaps the step, and a run shows what it loses to waiting."""

import os
import sys
from dataclasses import replace

import pytest
import torch

from steadytrain.core.options.shared import RunOptions
from steadytrain.core.tracking.usage import WaitWatch, peak_memory_gb
from steadytrain.diffusion.data.dataset import TrainingImages
from tests.support.training import metrics
from tests.support.watching import watch_passes


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has workers by default")
def test_other_processes_read_by_default_and_need_no_shared_memory(train, monkeypatch):
    batch, passes = TrainingImages.batch, watch_passes(monkeypatch)
    monkeypatch.setattr(TrainingImages, "batch", lambda *given: replace(batch(*given), names=[os.getpid()]))

    output = train(dataloader_num_workers=None)

    assert len(passes) == 2
    assert not any(os.getpid() in each.batch.names or each.batch.weights.is_shared() for each in passes)
    assert all(
        0 < waited < metrics(output, "seconds")[step] for step, waited in metrics(output, "data_wait_seconds").items()
    )
    assert 0.1 < metrics(output, "peak_memory_gb")[2] <= peak_memory_gb(torch.device("cpu")) < 100


@pytest.mark.parametrize(("waited", "warnings"), [(0.4, 0), (0.6, 1)])
def test_a_run_that_mostly_waits_says_so_once(capsys, waited, warnings):
    watch = WaitWatch(RunOptions())
    watch.step_done(100, 99)
    for _ in range(200):
        watch.step_done(1, waited)

    assert capsys.readouterr().err.count("60% of the time goes to waiting for data. Raise --dataloader") == warnings
