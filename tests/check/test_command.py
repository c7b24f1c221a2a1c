"""Exit codes, the JSON file and the process, as a user meets them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from steadytrain.__main__ import main
from steadytrain.check.report import KINDS
from tests.support.training import run_command, torchrun

CHECK = [sys.executable, "-m", "steadytrain", "check"]
FAULTY = Path(__file__).parent / "scripts" / "clipping_misses_weights.py"
TRAINING = """
model = two_layers()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2): loss_of(model).backward(); update(optimizer)
"""


@pytest.fixture
def command(check, tmp_path):
    """Return the exit code, and the JSON file's content."""

    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main(["check", "--json", "report.json", *map(str, words)])
        file = tmp_path / "report.json"
        return ending.value.code, json.loads(file.read_text()) if file.exists() else None

    return run


@pytest.mark.slow
def test_findings_give_exit_code_1_and_are_printed_and_stored(tmp_path):
    done = subprocess.run([*CHECK, "--json", tmp_path / "report.json", FAULTY], capture_output=True, text=True)

    report = json.loads((tmp_path / "report.json").read_text())
    (finding,) = report["findings"]
    assert (done.returncode, finding["kind"], report["steps"]) == (1, "clipping_misses_weights", 10)
    for fact in (f"{FAULTY}:{finding['line']}", *finding["tensors"], finding["cost"], *finding["fix"].splitlines()):
        assert fact in done.stdout
    assert all(f"{item['kind']}: {item['reason']}" in done.stdout for item in report["not_checked"])


def test_the_script_gets_its_own_flags_and_finds_the_modules_beside_it(command, write_script, tmp_path):
    (tmp_path / "beside.py").write_text("FLAGS = ['--steps', '7', '--json=x', '-h']")
    script = write_script(TRAINING + "import beside; assert sys.argv[1:] == beside.FLAGS and __name__ == '__main__'")
    code, report = command("--steps=5", script, "--steps", "7", "--json=x", "-h")
    assert (code, report["findings"], report["steps"], report["error"]) == (0, [], 2, None)


def test_a_copy_of_the_package_beside_the_script_is_the_one_that_it_imports(command, write_script, tmp_path):
    (tmp_path / "steadytrain").mkdir()
    for name in ("__init__", "isolation"):
        (tmp_path / "steadytrain" / f"{name}.py").write_text("IS_EDITED = True")
    _, report = command(write_script("from steadytrain.isolation import IS_EDITED" + TRAINING))
    assert (report["steps"], report["error"]) == (2, None)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("import no_such_library", "No module named 'no_such_library'"),
        ("def broken(", "SyntaxError"),
        ("sys.exit('--data is missing')", "--data is missing"),
        ("sys.exit(1)", "code 1"),
        ("print('done')", "No torch optimizer took a step"),
        ("torch.multiprocessing.spawn(print, nprocs=2)", "single device"),
        ("os._exit(0)", "ended abruptly"),
        (TRAINING + "raise KeyError('caption')", "KeyError: 'caption'"),
        (TRAINING + "os.kill(os.getpid(), 9)", "was killed"),
    ],
    ids=range(9),
)
def test_a_script_that_cannot_be_run_gives_exit_code_2_and_its_error(command, write_script, capfd, script, words):
    code, report = command(write_script(script))
    assert (code, report["findings"], report["passed"], len(report["not_checked"])) == (2, [], [], len(KINDS))
    assert words in report["error"]
    assert words in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "no file missing.py"),
        (["--steps=0", FAULTY], "--steps"),
        (["--json=nowhere/report.json", FAULTY], "folder that exists"),
        (["--json", "train.py", "photos"], "would overwrite"),
    ],
)
def test_bad_input_is_named(command, capfd, words, message):
    assert command(*words)[0] == 2
    assert message in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_check_ends_the_script_and_removes_the_scratch_folder(tmp_path, number):
    (tmp_path / "train.py").write_text("import os, time; print(os.getpid(), flush=True); time.sleep(600)")
    (tmp_path / "tmp").mkdir()
    variables = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen([*CHECK, tmp_path / "train.py"], stderr=subprocess.PIPE, text=True, env=variables) as process:
        script = int(next(line for line in process.stderr if line.strip().isdigit()))
        process.send_signal(number)
    assert process.returncode == 128 + number
    with pytest.raises(ProcessLookupError):
        os.kill(script, 0)
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.slow
def test_a_script_that_needs_torchrun_and_spawns_its_workers(write_script, tmp_path):
    script = write_script("""
        def collate(batch):
            with open("results.txt", "w") as file: file.write("overwritten")
            return torch.randn(8, 4)
        if __name__ == "__main__":
            torch.distributed.init_process_group("gloo")
            model = nn.parallel.DistributedDataParallel(two_layers())
            optimizer = torch.optim.SGD(model.parameters())
            settings = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": collate}
            for batch in torch.utils.data.DataLoader(range(99), **settings):
                model(batch).square().mean().backward(); update(optimizer)
    """)
    (tmp_path / "results.txt").write_text("kept")
    assert "No finding in 10 steps" in run_command([*torchrun(1), *CHECK[1:], script], cwd=tmp_path).stdout
    assert (tmp_path / "results.txt").read_text() == "kept"
