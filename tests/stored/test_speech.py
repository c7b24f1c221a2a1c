"""Tables and checkpoints that a release wrote serve in every later one. Never write the stored files anew."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from steadytrain.parler import ParlerTTS
from steadytrain.parler.data.prepared import PreparedClips
from tests.support.speech import GOLDEN, column_of, train_parler

STORED = GOLDEN / "format-1"
WRITTEN_WITH = {"whole": {}, "lora": {"use_lora": True, "rank": 1, "lora_layers": "v_proj,fc1"}}
LOSS_OF_STEP_3 = {"whole": 1.991114, "lora": 2.330330}  # of the runs that wrote them
# With no rate and next to no gradient, a step only lets the moments decay.
ONE_STEP_WITHOUT_EFFECT = {"learning_rate": 0, "max_grad_norm": 1e-30, "max_steps": 3}


def test_a_table_of_format_version_1_opens():
    clips = PreparedClips(list((STORED / "prepared").iterdir()))
    assert clips.notes["format_version"] == 1
    assert [clips.text("prompt", row) for row in range(len(clips))] == ["one", "two quick", "three lazy dogs"]
    assert clips.label_steps().tolist() == [len(clips.labels(row)) for row in range(3)] == [12, 15, 18]


@pytest.mark.parametrize("kind", WRITTEN_WITH)
def test_a_checkpoint_of_format_version_1_loads_and_resumes_whole(kind, tmp_path):
    stored = shutil.copytree(STORED / kind, tmp_path / "out") / "checkpoint-2"
    assert ParlerTTS.from_pretrained(stored).speak("one", "A man.", max_length=6).ndim == 1

    places = {"model_name_or_path": STORED / "base", "save_to_disk": STORED / "prepared", "output_dir": stored.parent}
    rows = train_parler(**places, **WRITTEN_WITH[kind], **ONE_STEP_WITHOUT_EFFECT)

    resumed = stored.with_name("checkpoint-3")
    assert column_of(rows) == pytest.approx([LOSS_OF_STEP_3[kind]], abs=2e-5)
    for file in stored.glob("*.safetensors"):
        torch.testing.assert_close(load_file(resumed / file.name), load_file(file), rtol=0, atol=1e-7)
    before, after = (torch.load(folder / "optimizer.bin")["state"] for folder in (stored, resumed))
    assert {place: state["step"] for place, state in after.items()} == dict.fromkeys(before, 3)
    for place, moments in before.items():
        torch.testing.assert_close(after[place]["exp_avg"], 0.9 * moments["exp_avg"], rtol=1e-5, atol=1e-20)
