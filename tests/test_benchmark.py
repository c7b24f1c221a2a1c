import importlib
import re
import sys

import pytest

from tests.support.training import ROOT, run_command

BENCHMARK = [sys.executable, ROOT / "scripts" / "benchmark.py", "--size=toy", "--steps=1", "--rounds=1"]
TINY_PICTURES = ["--sd_resolution=128", "--sd3_resolution=32", "--flux_resolution=32"]


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("benchmark")


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["sd3", "sd", "flux", "parler"])
def test_it_measures_our_trainer_without_a_peer(workload, device, tmp_path):
    flags = [f"--workloads={workload}", f"--device={device}", f"--work_dir={tmp_path}"]
    report = run_command([*BENCHMARK, *TINY_PICTURES, *flags]).stdout
    assert re.search(rf"\n\| {workload} \| [^|]+ \| [1-9][\d,]{{2,}} \|", report)
    loading, training, libraries = map(float, re.findall(r"\d+\.\d+", report.splitlines()[-1]))
    assert min(loading, training) >= libraries
    assert libraries > 0.1 or device == "cuda"
    assert "Against" not in report


def test_a_wrong_checkout_is_refused_before_any_model_is_built(tmp_path):
    refusal = run_command([*BENCHMARK, f"--sd_scripts={tmp_path}", f"--work_dir={tmp_path}"], expect=1).stdout
    assert "lacks train_network.py" in refusal
    assert not list(tmp_path.iterdir())


def test_contenders_alternate_and_are_compared(benchmark_script, monkeypatch, capsys):
    order = []

    def measure(name, contender, options, work_dir):
        order.append(contender.tool)
        steps, peak, operators = ([1, 2, 9], 7, 60) if contender.tool == "steadytrain" else ([3, 3, 3], 10, 80)
        return benchmark_script.Measurement(steps, 20.0, peak, 100, operators, "a machine")

    monkeypatch.setattr(benchmark_script, "measure", measure)
    monkeypatch.setattr(benchmark_script, "build_workload", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["benchmark.py", "--workloads=sd3", f"--diffusers={ROOT}"])
    benchmark_script.main()

    assert order == ["steadytrain", "diffusers", "diffusers", "steadytrain"]
    assert "| sd3 | sd3, diffusers | 1.50x | 0.75x | 0.70x |" in capsys.readouterr().out


def test_the_table_sets_both_kinds_of_kernels_beside_the_same_run_of_the_peer(benchmark_script, monkeypatch, capsys):
    flags = {}

    def measure(name, contender, options, work_dir):
        flags[name] = set(contender.flags)
        step = 6 if contender.tool == "diffusers" else 4 if "--no_cpu_kernels" in contender.flags else 3
        return benchmark_script.Measurement([step], 20.0, 1, 100, 10, "a machine")

    monkeypatch.setattr(benchmark_script, "measure", measure)
    monkeypatch.setattr(benchmark_script, "build_workload", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["benchmark.py", "--table", "--fraction=0.25", f"--diffusers={ROOT}"])
    benchmark_script.main()

    report = capsys.readouterr().out
    assert "| SD 1.5 LoRA, default settings | diffusers | 1.50x | 2.00x |" in report
    assert "Parler" not in report
    assert flags["sd"] == flags["sd, diffusers"] == flags["sd-center"] - {"--center_crop"}
    assert flags["flux-48gb, diffusers"] - flags["flux-48gb no_cpu_kernels"] == {"--gradient_checkpointing"}
    assert {"--gradient_checkpointing_fraction=0.25", "--mixed_precision=no"} < flags["flux-48gb no_cpu_kernels"]
