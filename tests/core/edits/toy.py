"""A script on a model of a few weights, whose loop the flags change as a researcher would. A run takes milliseconds."""

import copy
import os
import signal
from dataclasses import dataclass

import torch

from steadytrain.api import Run, RunOptions, Weights, option, run_script


@dataclass(kw_only=True)
class Options(RunOptions):
    """This trainer."""

    output_dir: str = "out"
    method: str = option("", "Words that switch on parts of the script.")
    trouble: str = option("", "What happens in step 3, and where.", per_launch=True)


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def main(options):
    with Run(options) as run:
        uses = set(options.method.split())
        samples = torch.utils.data.TensorDataset(torch.randn(16, 3))
        run.plan(samples)
        student = torch.nn.Sequential(
            torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3) if "norm" in uses else torch.nn.Tanh()
        )
        weights, target = Weights(student=student), copy.deepcopy(student).requires_grad_(False).eval()
        if "added" in uses:
            weights.add("target", target).requires_grad_(False)
        if "ema" in uses:
            weights.start_ema(decay=0.5)
        if "critic" in uses:
            critic = weights.add("critic", torch.nn.Linear(3, 1))
            run.add_optimizer("critic", torch.optim.Adam(critic.parameters(), lr=0.03), max_grad_norm=0.01)
        run.prepare(weights)
        mean, counter = torch.zeros(3), Counter()
        if "keep" in uses:
            for name, thing in {"target": target, "mean": mean, "counter": counter}.items():
                run.keep(name, thing)

        def happens(place):
            kind, _, where = options.trouble.partition(" ")
            if where != place or number != 3:
                return False
            if kind == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            if kind == "error":
                raise ZeroDivisionError
            return True

        def loss_of(batch):
            inputs = batch[0].to(run.device)
            made = student(inputs).float()
            if "keep" in uses:
                mean.lerp_(inputs.mean(0).cpu(), 0.5)
            happens("loss" if torch.is_grad_enabled() else "evaluation")
            with weights.ema_weights():
                goal = (student if "ema" in uses else target)(inputs + 1) + mean.to(run.device) + counter.count
            if "norm" in uses:
                goal = goal + student[1].running_mean
            loss = (made - goal).square().mean()
            if "critic" not in uses:
                return loss
            fake, real = critic(made).float().mean(), critic(inputs).float().mean()
            critic_loss = (fake - real) * (torch.nan if happens("critic") else 1)
            if happens("gradient"):
                critic_loss.register_hook(lambda gradient: gradient * torch.inf)
            turn = "both" if "turns" not in uses else ("critic", "student")[number % 2]
            return {
                "loss": (loss - fake).detach() if turn == "critic" else loss - fake,
                "critic_loss": None if turn == "student" else critic_loss,
            }

        for step in run.steps():
            number = step.number
            if happens("top") and "break" in options.trouble:
                break
            counter.count += "keep" in uses
            for batch in step:
                run.backward(loss_of, batch)
            run.update()
            if "evaluate" in uses:
                run.log(run.evaluate(loss_of, samples, 8))
            if "validate" in uses:
                with run.skippable():
                    run.log(run.evaluate(loss_of, samples, 8))
            happens("middle")
            if "follow" in uses or ("copy" in uses and number == 3):
                for theirs, ours in zip(target.parameters(), student.parameters(), strict=True):
                    theirs.data.lerp_(ours.data, 0.5)
            if "shrink" in uses:
                student[0].weight.data *= 0.9
            if happens("bottom") and "break" in options.trouble:
                break
        if "export" in uses:
            student.load_state_dict(target.state_dict())
        run.save_result()


if __name__ == "__main__":
    run_script(main, Options, __doc__)
