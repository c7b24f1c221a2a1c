"""`steadytrain report`, on real runs and in a real browser."""

import json
import shutil
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import soundfile

from steadytrain.__main__ import main
from steadytrain.commands.report.page import write_report
from steadytrain.commands.report.runs import read_run
from steadytrain.commands.report.samples import MOST_STEPS_SHOWN, read_samples
from steadytrain.core.errors import InputError
from steadytrain.core.loop.evaluation import in_dealt_order
from steadytrain.core.options.parser import parse_options
from steadytrain.core.tracking.eval_parts import EVAL_PARTS_FILE, eval_parts_row
from steadytrain.parler.data.dataset import SpeechSamples
from steadytrain.parler.options.trainer import ParlerOptions
from tests.support.training import metrics, run_command

MARKUP = "<img src=x onerror=\"document.title='ran'\"></td> {{ 7*7 }} $\\frac$ &amp; café 猫"


def write_run(folder, losses, **options):
    folder.mkdir()
    rows = [{"step": step, "eval_loss": loss} for step, loss in losses.items()]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "options.json").write_text(json.dumps(options))
    return folder


def write_speech(run, step, text):
    (folder := run / f"samples/step-{step:06}").mkdir(parents=True)
    soundfile.write(folder / "0000.wav", np.zeros(8000), 16000)
    (folder / "metadata.jsonl").write_text(json.dumps({"file_name": "0000.wav", "prompt": text}))


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        yield browser.new_page(offline=True)
        browser.close()


@pytest.mark.slow
def test_a_browser_shows_runs_side_by_side_and_text_as_text(train, unseen_pictures, tmp_path, page):
    validation = {"validation_prompt": MARKUP, "validation_steps": 2, "validation_inference_steps": 2}
    evaluation = {"eval_data_dir": unseen_pictures, "eval_steps": 2, "keep_best": True}
    images = train(max_train_steps=4, num_validation_images=2, **evaluation, **validation)
    losses = metrics(images, "eval_loss")
    best = min(losses, key=losses.get)
    (images / "options.json").write_text((images / "options.json").read_text().replace("onerror", "changed since"))
    speech = write_run(tmp_path / "<b>voice", {0: 3.0, 5: 1.0, 9: 2.0}, seed=1, learning_rate=0.5)
    write_speech(speech, 5, MARKUP)

    main(["report", str(images), str(speech)])
    alone = shutil.move(images / "report.html", tmp_path / "alone.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(alone.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    verdict = page.locator(".verdict").first.inner_text()
    assert f"step {best}, in {images / 'best'}" in verdict
    assert "eval_loss on 5 held-out images" in verdict
    assert page.locator(".verdict h3").all_inner_texts() == [str(images), str(speech)]
    left, right = (card.bounding_box() for card in page.locator(".verdict").all())
    assert (left["y"], left["x"] < right["x"]) == (right["y"], True)
    titles = ["eval_loss", "Training loss", "Learning rate", "Gradient norm"]
    assert page.locator(".charts figcaption").all_inner_texts() == titles
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (4 + 2 * 2)
    marked = [text.partition(",")[0] for text in page.locator(".best figcaption").all_inner_texts()]
    assert marked == [f"Step {best}", "Step 5"]
    page.wait_for_function("() => document.querySelector('audio').duration == 0.5")
    assert page.locator(".prompt").all_inner_texts() == [MARKUP] * 3
    sample = page.locator(".steps label span").first
    for width in (page.viewport_size["width"], 130):  # it opens, and closes again
        sample.click()
        assert sample.bounding_box()["width"] == width
        assert (MARKUP in sample.inner_text()) == (width > 130)
    assert not page.locator("details table").is_visible()
    differing = dict(row.split("\t", 1) for row in page.locator("#differing tbody tr").all_inner_texts())
    assert (differing["--learning_rate"], "--seed" in differing) == ("0.001\t0.5", False)


def write_parts(run, parts_by_step):
    rows = ({"step": step, **eval_parts_row(parts, held_out=3)} for step, parts in parts_by_step.items())
    (run / EVAL_PARTS_FILE).write_text("".join(json.dumps(row) + "\n" for row in rows))


def report_of(run):
    return " ".join(write_report([str(run)]).read_text(encoding="utf-8").split())


def test_a_loss_on_training_images_gives_no_verdict(train, capsys):
    output = train(eval_steps=2, train_batch_size=4)
    assert "cannot tell which step is best" in capsys.readouterr().out.splitlines()[-1]
    parts = [json.loads(line) for line in (output / EVAL_PARTS_FILE).read_text().splitlines()]
    sums = {row["step"]: sum(row[f"part_{place}"] for place in range(16)) for row in parts}
    assert sums == pytest.approx(metrics(output, "eval_loss"))

    assert read_run(str(output)).best_step is None
    (output / EVAL_PARTS_FILE).unlink()  # as in a run of an earlier release
    assert "No step can be recommended: eval_loss was measured on training images" in report_of(output)


def test_the_training_folder_is_not_held_out_under_another_flag(train, pictures):
    assert read_run(str(train(eval_steps=1, max_train_steps=1, eval_data_dir=pictures))).held_out == 0


def test_clips_of_the_training_split_do_not_count_as_held_out():
    def count(*flags):
        given = ["--model_name_or_path=m", "--output_dir=o", "--train_dataset_name=d", "--do_train", "--do_eval"]
        clips = MagicMock(options=parse_options(ParlerOptions, [*given, *flags]), **{"__len__.return_value": 3})
        return SpeechSamples.held_out_count(clips)

    assert count("--eval_split_name=train") == count("--eval_split_name=train", "--eval_dataset_name=d") == 0
    assert count() == count("--eval_split_name=train", "--eval_dataset_name=other") == 3


def test_steps_are_told_apart_by_paired_differences(tmp_path):
    best = np.linspace(0.001, 0.1, 16)  # their spread is far above any gap between the steps
    mixed, steady = np.resize([0.004, -0.002], 16), np.full(16, 0.0002)
    parts = {0: best * 2, 1: best + mixed, 2: best, 3: best + 1e-8, 4: best + steady}
    run = write_run(tmp_path / "run", {step: values.sum() for step, values in parts.items()}, resolution=8)
    write_parts(run, parts)

    assert parts[4].sum() < parts[1].sum()
    assert "<strong>Steps 1, 2 and 3</strong> cannot be told apart" in report_of(run)
    assert "on 3 held-out images" in report_of(run)
    write_parts(run, parts | {0: best + 50 * mixed})
    assert "No step is clearly better than the model that the run began with" in report_of(run)


def test_the_parts_have_one_order_on_any_number_of_ranks():
    assert in_dealt_order([[0, 3], [1], [2]]) == in_dealt_order([[0, 2], [1, 3]]) == [0, 1, 2, 3]


def test_a_pruned_best_is_not_recommended_and_the_next_best_is(tmp_path):
    run = write_run(tmp_path / "run", {0: 0.9, 2: 0.1, 4: 0.3, 6: None, 8: 0.4})
    for step in (4, 6, 8):
        (run / f"checkpoint-{step}").mkdir()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')

    text = write_report([str(run)]).read_text(encoding="utf-8")

    assert "The best was <strong>step 2</strong>, whose weights were not kept" in text
    assert f"is step 4, in <code>{run / 'checkpoint-4'}</code>, with eval_loss 0.3000" in text
    assert "Unfinished, at step 8" in text


def test_of_many_steps_the_first_the_last_and_the_best_are_shown(tmp_path):
    run = write_run(tmp_path / "run", {step: abs(step - 38) for step in range(100)})
    for step in range(100):
        write_speech(run, step, "words")

    steps = [samples.step for samples in read_samples(read_run(str(run)))]

    assert {0, 38, 99} <= set(steps)
    assert len(steps) <= MOST_STEPS_SHOWN


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    run = write_run(tmp_path / "run", {})
    (run / "checkpoint-2").mkdir()
    with pytest.raises(InputError, match=f"has no metrics.jsonl. Did you mean {run}"):
        write_report([str(run), str(run / "checkpoint-2")])
    assert not (run / "report.html").exists()


def test_a_run_that_has_only_begun_is_reported_without_torch(tmp_path):
    run = write_run(tmp_path / "run", {})
    program = "import sys; from steadytrain.__main__ import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    run_command([sys.executable, "-c", program, "report", run])
    assert "the run has no eval_loss" in (run / "report.html").read_text(encoding="utf-8")
