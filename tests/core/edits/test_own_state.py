"""Whatever a loop's body changes is resumed exactly, however the run ends. So are several optimizers."""

import contextlib
import copy
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from steadytrain.api import InputError, Runtime
from steadytrain.core.checkpoints.kept import KeptState
from steadytrain.core.errors import NumericalError, Stopped
from steadytrain.core.randomness import seed_globally
from tests.core.edits import toy
from tests.support.processes import deepspeed
from tests.support.training import ROOT, as_flags, metrics, run_main

EXTRA = "extra_weights.safetensors"
USUAL = {"max_train_steps": 5, "train_batch_size": 4, "learning_rate": 0.01, "seed": 1, "report_to": "none"}
USUAL |= {"dataloader_num_workers": 0}


@pytest.fixture
def toy_flags(tmp_path):
    return lambda method, name, **changes: as_flags(USUAL | {"method": method, "output_dir": tmp_path / name} | changes)


@pytest.fixture
def play(toy_flags, tmp_path):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(method, name="out", **changes):
        run_main(toy, toy_flags(method, name, **changes))
        return tmp_path / name

    yield run
    for number, handler in handlers.items():  # a stopped run leaves them ignored
        signal.signal(number, handler)


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(load_file(first / EXTRA), load_file(second / EXTRA), rtol=0, atol=tolerance)


def saved_steps(output):
    return sorted(int(path.name.rpartition("-")[2]) for path in output.glob("*-[0-9]"))


@pytest.mark.parametrize("method", ["keep follow", "added follow", "shrink", "ema", "critic", "critic turns keep"])
def test_a_checkpoint_holds_the_state_at_the_end_of_the_body(play, method):
    whole = play(method, "whole", checkpointing_steps=2)

    assert_same(play(method, resume_from_checkpoint=whole / "checkpoint-2"), whole)


@pytest.mark.parametrize(
    ("method", "trouble", "saved"),
    [
        ("keep follow", "signal loss", [3]),
        ("keep follow validate", "signal evaluation", [3]),
        ("keep follow evaluate", "signal evaluation", [3]),
        ("shrink", "signal middle", [3]),
        ("norm", "signal loss", [3]),
        ("", "signal loss", [2]),
        ("keep follow", "error top", [2]),
        ("keep follow", "error loss", []),
        ("shrink", "error loss", [2]),
        ("shrink", "error middle", []),
        ("", "error middle", [3]),
        ("keep follow", "break top", [2]),
        ("keep follow", "break bottom", [3]),
    ],
)
def test_a_run_that_ends_within_a_body_saves_only_what_resumes_exactly(play, tmp_path, method, trouble, saved):
    ends = {"signal": pytest.raises(Stopped), "error": pytest.raises(ZeroDivisionError)}
    with ends.get(trouble.split()[0], contextlib.nullcontext()):
        play(method, trouble=trouble)

    assert saved_steps(tmp_path / "out") == saved
    assert_same(play(method, resume_from_checkpoint="latest"), play(method, "whole"))


@pytest.mark.parametrize(
    "ending",
    [
        {"max_train_minutes": 1e-9},
        {"max_train_steps": 2},
        {"early_stopping_patience": 1, "load_best_model_at_end": False},
    ],
    ids=["time limit", "last step", "early stop"],
)
def test_a_run_that_has_ended_goes_on_exactly_whatever_it_exported(play, ending):
    method = "keep follow validate export"
    assert 0 < max(saved_steps(play(method, **ending))) < 5

    longer = play(method, resume_from_checkpoint="latest", early_stopping_patience="none")

    assert_same(longer, play("keep follow export", "whole"))  # so evaluation has left the kept state alone too


def test_weights_that_change_after_the_loop_are_the_result_and_no_checkpoint(play, capsys):
    assert saved_steps(play("export")) == []
    assert "could not be resumed exactly" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["follow", "copy"])
def test_a_module_that_changes_unknown_to_the_run_stops_it(play, tmp_path, method):
    with pytest.raises(InputError, match=r"a Sequential whose 0\.weight changes.*run\.keep\("):
        play(method, checkpointing_steps=3)
    assert saved_steps(tmp_path / "out") == []


@pytest.mark.slow
def test_watching_the_loss_compiles_nothing_again(play, monkeypatch):
    graphs, compile_module = [], torch.nn.Module.compile
    counting = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compile_module(module, backend=counting))
    torch.compiler.reset()

    with pytest.raises(InputError, match="changes between steps"):
        play("copy", compile=True)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("", "keep", r"written without `run\.keep\('target'"),
        ("keep", "", "holds counter, mean"),
    ],
)
def test_a_checkpoint_must_hold_what_the_script_keeps(play, first, second, message):
    checkpoint = play(first, "first", max_train_steps=1) / "last-state-1"

    with pytest.raises(InputError, match=message):
        play(second, resume_from_checkpoint=checkpoint)


def test_what_cannot_be_kept_is_refused():
    kept, counter = KeptState(Runtime.local(), None), toy.Counter()
    with pytest.raises(InputError, match="is a dict"):
        kept.add("plain", {})
    kept.add("counter", counter)
    counter.count = np.float64(1)
    with pytest.raises(InputError, match="may hold only tensors"):
        kept.require_storable()
    kept.add("replaced", torch.zeros(1))
    with pytest.raises(InputError, match="Change it in place"):
        kept.fingerprints()


def test_an_ema_follows_its_decay_from_the_first_step_and_is_the_result(play):
    first = load_file(play("", "start", max_train_steps=0) / EXTRA)
    output = play("ema", max_train_steps=2, checkpointing_steps=1)

    steps = [load_file(output / f"checkpoint-{step}" / EXTRA) for step in (1, 2)]
    expected = {name: (first[name] + steps[0][name]) / 4 + steps[1][name] / 2 for name in first}
    torch.testing.assert_close(load_file(output / EXTRA), expected)


@pytest.mark.parametrize("method", ["critic", "critic turns"])
def test_two_optimizers_do_what_a_plain_loop_does(play, method):
    start = load_file(play(method, "start", max_train_steps=0) / EXTRA)
    output = play(method, train_batch_size=8, gradient_accumulation_steps=2, adam_weight_decay=0)

    with torch.random.fork_rng(devices=[]):
        seed_globally(1)
        inputs = torch.randn(16, 3)
    student, critic = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), torch.nn.Linear(3, 1)
    models = torch.nn.ModuleDict({"student": student, "critic": critic})
    models.load_state_dict(start)
    goal = copy.deepcopy(student)(inputs + 1).detach()
    rules = [(critic, torch.optim.Adam(critic.parameters(), 0.03), 0.01)]
    rules.append((student, torch.optim.Adam(student.parameters(), 0.01), 1))
    for step in range(1, 6):
        models.zero_grad()
        ((student(inputs) - goal).square().mean() - critic(student(inputs)).mean()).backward()
        critic.zero_grad()
        (critic(student(inputs).detach()).mean() - critic(inputs).mean()).backward()
        for model, optimizer, limit in [rules[step % 2]] if "turns" in method else rules:
            torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()
    torch.testing.assert_close(load_file(output / EXTRA), dict(models.state_dict()))
    assert metrics(output, "critic_lr") == dict.fromkeys([2, 4] if "turns" in method else range(1, 6), 0.03)


@pytest.mark.parametrize(
    ("trouble", "message"), [("nan critic", "The critic_loss is nan at step 3"), ("nan gradient", "at or after critic")]
)
def test_a_second_optimizer_is_guarded_against_nan(play, trouble, message):
    with pytest.raises(NumericalError, match=message):
        play("critic", trouble=trouble)


def test_an_fp16_overflow_of_one_optimizer_skips_all_and_lowers_the_one_scale(play):
    output = play("critic", trouble="nan gradient", mixed_precision="fp16", checkpointing_steps=1)

    before, after = (torch.load(output / f"checkpoint-{step}/scaler.pt")["scale"] for step in (2, 3))
    assert after == before / 2
    assert_same(output / "checkpoint-2", output / "checkpoint-3")
    assert_same(play("critic", "resumed", resume_from_checkpoint=output / "checkpoint-3"), output)
    assert not torch.equal(*(load_file(path / EXTRA)["critic.weight"] for path in (output, output / "checkpoint-3")))


@pytest.mark.slow
def test_the_recipes_of_the_manual_resume_exactly_and_need_their_keep(edit, run, run_and_resume):
    page = (ROOT / "docs/research.md").read_text()
    target, critic = re.findall(r"^```diff\n(.*?)^```", page, re.DOTALL | re.MULTILINE)

    assert list(metrics(run_and_resume(edit(critic)), "critic_loss")) == [2]
    run_and_resume(edit(target))
    with pytest.raises(InputError, match="a UNet2DConditionModel whose"):
        run(edit(target.replace('run.keep("target", ', "(")))


@pytest.mark.slow
def test_two_ranks_resume_their_own_state_and_share_several_optimizers(start, toy_flags, play, tmp_path):
    script, method = Path(toy.__file__), "keep follow norm critic turns"

    start(script, toy_flags(method, "whole", checkpointing_steps=2), ranks=2).succeed()
    start(script, toy_flags(method, "out", resume_from_checkpoint=tmp_path / "whole/checkpoint-2"), ranks=2).succeed()
    start(script, toy_flags("critic ema", "two"), ranks=2).succeed()

    assert_same(tmp_path / "out", tmp_path / "whole")
    files = {path.stem for path in (tmp_path / "whole/checkpoint-2/kept").iterdir()}
    assert files == {"target", "counter", "mean", "mean.1", "trained-buffers", "trained-buffers.1"}
    assert_same(tmp_path / "two", play("critic ema", "one", gradient_accumulation_steps=2), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["DeepSpeed", "FSDP2"])
def test_sharding_refuses_several_optimizers(start, toy_flags, backend):
    environment = deepspeed() if backend == "DeepSpeed" else {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}

    job = start(Path(toy.__file__), toy_flags("critic", "out"), ranks=2, environment=environment)

    assert job.exit_codes() == [2, 2]
    assert f"{backend} takes only one" in job.output
