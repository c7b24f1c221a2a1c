"""Randomness of a script's own, what its loss returns, and habits from other training loops."""

import random

import numpy as np
import pytest
import torch

from steadytrain.api import DatasetSamples, Draw, InputError
from steadytrain.core.data.sampler import read_batch
from tests.core.edits.conftest import saved_tensors
from tests.support.training import assert_identical, differ, metrics

ANY_DRAW = "(torch.rand(()).item() + np.random.rand() + random.random())"


@pytest.mark.slow
def test_the_global_generators_follow_the_seed(device, edit, run, run_and_resume):
    script = edit(
        f"""
        -run.prepare(...
        +head = adapters.models["head"] = torch.nn.Conv2d(4, 4, 1)
        +at_start = {ANY_DRAW}
        +run.prepare(adapters)
        +in_loop = 0
         prediction = ...
        +prediction = head(prediction) + torch.randn_like(prediction) * (at_start + in_loop + {ANY_DRAW})
         for step in run.steps():
        +    in_step = {ANY_DRAW}
         for batch in step:
        +    in_loop = in_step + {ANY_DRAW}
        """,
    )

    cold = run_and_resume(script, gradient_accumulation_steps=2)
    warm = run(script, "warm", max_train_steps=3, gradient_accumulation_steps=2, eval_steps=1)

    torch.testing.assert_close(saved_tensors(warm), saved_tensors(cold), rtol=0, atol=0)
    assert differ(cold, run(script, max_train_steps=3, gradient_accumulation_steps=2, seed=2))


class Augmenting(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()])


def test_a_sample_is_the_same_in_whatever_batch_it_comes():
    samples, draws = DatasetSamples(Augmenting()), [Draw(0, seed) for seed in range(4)]

    together = read_batch(samples, draws)

    assert torch.equal(together, torch.cat([read_batch(samples, [draw]) for draw in draws]))
    assert len(together.unique()) == together.numel()


def test_augmentations_of_a_script_do_not_depend_on_the_workers(edit, run):
    script = edit(
        f"""
         data = ...
        +read = data.training.batch
        +from dataclasses import replace
        +data.training.batch = lambda draws: replace(read(draws), weights=torch.tensor([{ANY_DRAW} for _ in draws]))
        """,
    )

    assert_identical(run(script), run(script, "workers", dataloader_num_workers=2))


def test_a_loader_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="Give it a Dataset"):
        DatasetSamples(torch.utils.data.DataLoader(Augmenting()))


@pytest.mark.slow
def test_eval_loss_is_constant_without_training(device, edit, run):
    script = edit(f"-noise = ...\n+noise = torch.randn_like(latents) * {ANY_DRAW}")

    losses = metrics(run(script, learning_rate=0, eval_steps=1), "eval_loss")

    assert len(losses) == 3
    assert len(set(losses.values())) == 1


@pytest.mark.slow
def test_plain_numbers_and_keys_of_only_some_batches_are_logged(device, edit, run):
    script = edit(
        """
         errors = ...
        +number = batch.draws[0].sample
        +odd = {"odd": torch.tensor([3.0], device=run.device)} if number % 2 else {}
        +return odd | {"loss": batch.mean(errors), "plain": 0.5, "count": np.int64(number), "absent": None}
        """,
    )

    output = run(script, train_batch_size=1, gradient_accumulation_steps=5, eval_steps=2)

    for name, value in {"odd": 3, "plain": 0.5, "count": 2}.items():
        assert metrics(output, name) == pytest.approx({1: value, 2: value})
    assert metrics(output, "eval_odd") == pytest.approx({0: 3, 2: 3})


def test_a_loss_for_each_element_is_averaged_by_row(edit, run):
    script = edit("-errors = ...\n+errors = (prediction - noise).square()")

    assert metrics(run(script)) == pytest.approx(metrics(run(edit(""), "plain")))


@pytest.mark.parametrize(
    ("diff", "message"),
    [
        (" errors = ...\n+return errors", r"has shape \[2\]"),
        (" errors = ...\n+return errors.mean().item()", "returned a float"),
        (" errors = ...\n+return errors.mean(), 1", "returned a tuple"),
        (' errors = ...\n+return {"mse": errors.mean()}', r"the keys \['mse'\]"),
        (' errors = ...\n+return {"loss": errors.mean(), "note": "a"}', "'note' is a str"),
        (" errors = ...\n+return errors.mean().detach()", "depends on nothing that is trained"),
        (" errors = ...\n+errors.mean().backward()", "backward"),
        (" run.backward(...\n+run.backward(loss_of, batch)", "more often than the step has batches"),
        (" run.backward(...\n+run.state.engine.optimizer.step()", r"calls `optimizer\.step"),
        (" run.backward(...\n+run.state.engine.optimizer.zero_grad()", "clears the gradients"),
    ],
)
def test_a_mistake_in_the_loss_or_the_loop_gets_a_message(edit, run, diff, message):
    with pytest.raises(InputError, match=message):
        run(edit(diff))
