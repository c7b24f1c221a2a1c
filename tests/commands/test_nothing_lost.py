"""The commands replace only what they wrote, and never take an earlier run's result for the last one's."""

import json

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import load_file

from steadytrain.__main__ import main
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from tests.diffusion.test_kohya import write_layers
from tests.support.training import ADAPTER

DRAW = ["--prompt=a cat", "--steps=1", "--device=cpu"]


@pytest.fixture
def refusal(capsys):
    def run(*words):
        with pytest.raises(SystemExit, match="2"):
            main(list(map(str, words)))
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "line",
    [
        "report x --hub_token=@",
        "copy a b --hub_token @",
        "--hub_token @ sample",
        "sample --hub_token= @ --prompt a --output a.png",
    ],
)
def test_no_command_shows_a_token(refusal, line):
    assert "Secret" not in refusal(*line.replace("@", "hf_Secret9").split())


def test_export_replaces_only_an_export(tmp_path, refusal):
    adapter, ours = write_layers(tmp_path, "unet.conv_in") / ADAPTER, tmp_path / "ours.safetensors"
    (model := tmp_path / "model.safetensors").write_bytes(adapter.read_bytes())

    assert "is no export of" in refusal("export", adapter, model)
    assert model.read_bytes() == adapter.read_bytes()
    for precision in ("fp16", "fp32"):
        main(["export", str(adapter), str(ours), "--precision", precision])
    assert {tensor.element_size() for tensor in load_file(ours).values()} == {4}


def test_sample_replaces_only_its_own_picture_as_it_was(models, tmp_path, refusal):
    words = ["sample", str(models["lora"]), *DRAW, f"--output={tmp_path / 'x.png'}"]
    main(words)
    first = (tmp_path / "x.png").read_bytes()
    main([*words, "--seed=1"])
    assert (tmp_path / "x.png").read_bytes() != first

    with Image.open(tmp_path / "x.png") as picture:
        notes, turned = PngInfo(), picture.rotate(90)
        for key, text in picture.text.items():
            notes.add_text(key, text)
    for info in (notes, None):
        turned.save(tmp_path / "x.png", pnginfo=info)
        assert "is no picture of this command" in refusal(*words)


def test_report_replaces_only_a_report(tmp_path, refusal):
    (tmp_path / "metrics.jsonl").touch()
    for _ in range(2):
        main(["report", str(tmp_path)])
    (tmp_path / "report.html").write_text("my notes")
    assert "is no report" in refusal("report", tmp_path)


def test_an_earlier_result_is_neither_taken_after_a_failed_run_nor_left_beside_a_new_one(
    train, tmp_path, refusal, monkeypatch
):
    output = train("sdxl_dreambooth", max_train_steps=1, export_kohya=True, output_kohya_format=True)
    earlier = {path.name: path.read_bytes() for path in (*output.glob("*.safetensors"), *output.glob("kohya/*"))}
    with monkeypatch.context() as patch:
        patch.setattr(Run, "update", lambda run: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(seed=2)

    for weights in (output, output / ADAPTER):
        assert "earlier run" in refusal("export", weights, tmp_path / "x.safetensors")
        assert "earlier run" in refusal("sample", weights, *DRAW, "--output", tmp_path / "x.png")
        with pytest.raises(InputError, match="earlier run"):
            train(name="other", init_lora=weights)

    assert "earlier run" in refusal("speak", output, "Hello.", "--output", tmp_path / "x.wav")

    train(seed=3, max_train_steps=1)
    assert [path.name for path in (*output.glob("*.safetensors"), *output.glob("kohya/*"))] == [ADAPTER]
    kept = {(path.name, path.read_bytes()) for path in output.glob("earlier-runs/**/*.safetensors")}
    assert len(earlier) == 3
    assert kept >= earlier.items()


def test_the_files_of_another_kind_of_result_leave_too(train):
    output = train("controlnet", max_train_steps=1)
    train(max_train_steps=1)

    listed = json.loads((output / "steadytrain.json").read_text())["files"]
    assert {path.name for path in output.glob("*.safetensors")} == set(listed)
    assert not (output / "config.json").exists()
    assert (output / "earlier-runs/1/diffusion_pytorch_model.safetensors").exists()
