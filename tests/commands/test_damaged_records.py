"""Whatever stands in a run's records, the commands do their work or name the damage."""

import contextlib
import json

import pytest

from steadytrain.__main__ import main
from steadytrain.commands.report.page import write_report
from steadytrain.commands.report.runs import read_run
from tests.commands.test_report import write_run, write_speech

ODD_VALUES = [
    '"x"',
    "[[1]]",
    '{"a": 1}',
    "true",
    "-1",
    "1e308",
    "9" * 400,
    "[" * 500 + "]" * 500,
    "[" * 10**5 + "]" * 10**5,
]
MANIFEST = dict.fromkeys(("step", "epoch", "offset", "samples", "total_steps", "skipped_steps", "seed"), 2)
MANIFEST |= {"parameters": [], "options": {}, "protected": [], "files": {}, "format_version": 1}


def spoiled(record, value):
    return json.dumps(record).replace('"?"', value)


def test_a_report_keeps_the_sound_rows(tmp_path):
    run = write_run(tmp_path / "run", {1: 0.5, 2: 0.25}, validation_prompts=7, early_stopping_patience="x")
    write_speech(run, 2, "words")
    (run / "steadytrain.json").write_text(json.dumps(MANIFEST))
    rows = [{"step": "?", "loss": 1}, {"step": 3, "loss": "?"}, {"step": 4, "loss": -1e308}]
    with (run / "metrics.jsonl").open("a") as file:
        file.writelines(spoiled(row, value) + "\n" for row in rows for value in ODD_VALUES)
    for value in ODD_VALUES:
        with (run / "eval_parts.jsonl").open("a") as file:
            file.write(spoiled({"step": 1, "held_out": 2, "batches": 2, "part_0": "?", "part_1": 0}, value) + "\n")
    (run / "samples/step-000002/metadata.jsonl").write_text('{"file_name": [], "prompt": 1}')

    assert "Take <strong>step 2" in write_report([str(run)]).read_text(encoding="utf-8")
    for value in ODD_VALUES:
        (run / "options.json").write_text(spoiled({"seed": "?"}, value))
        assert len(str(read_run(str(run)).options)) < 500


def test_a_report_does_without_a_damaged_manifest(tmp_path):
    run = write_run(tmp_path / "run", {1: 0.5, 2: 0.25})
    evaluations = ["?", {"losses": "?"}, {"losses": [["?", 1]]}, {"losses": [[1, "?"]]}, {"first_step": "?"}]
    records = [{"weights_of_step": "?"}, *({"evaluations": record} for record in evaluations)]
    for change in [{name: "?"} for name in ("step", "total_steps", "options", "files")] + [
        {"options": item} for item in records
    ]:
        for value in ODD_VALUES:
            (run / "steadytrain.json").write_text(spoiled(MANIFEST | change, value))
            assert read_run(str(run)).best_step in (2, None)


def test_sample_and_export_name_a_damaged_option(train, tmp_path, capsys):
    output = train(max_train_steps=0)
    manifest = json.loads((output / "steadytrain.json").read_text())
    draw = ["sample", str(output), "--prompt=a", "--device=cpu", f"--output={tmp_path / 'x.png'}"]
    for name in (
        "validation_inference_steps",
        "validation_width",
        "validation_guidance_scale",
        "clip_skip",
        "resolution",
    ):
        for value in ('"x"', "[[1]]", "9" * 400):
            (output / "steadytrain.json").write_text(
                spoiled(manifest | {"options": manifest["options"] | {name: "?"}}, value)
            )
            with pytest.raises(SystemExit, match="2"):
                main(draw)
            assert f"are damaged: {name}" in capsys.readouterr().err
    for name in ("family", "caption_prefix", "prediction_type"):
        for value in ODD_VALUES:
            (output / "steadytrain.json").write_text(
                spoiled(manifest | {"options": manifest["options"] | {name: "?"}}, value)
            )
            with contextlib.suppress(SystemExit):
                main(["export", str(output)])
            printed = capsys.readouterr()
            assert "Wrote" in printed.out or "There is no model family" in printed.err
