"""A script on a stack of small blocks, whose loss changes all that a loss can: kept state, buffers and its batch."""

import functools
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from steadytrain.api import Run, RunOptions, Weights, option, run_script

BLOCKS = 8


@dataclass(kw_only=True)
class Options(RunOptions):
    """This trainer."""

    critic: bool = option(False, "Train a second optimizer.")
    runs_out: str = option("", "The half and the number of a pass that fails once, on the last rank.", per_launch=True)
    grows_at: int = option(0, "The step from which samples are longer.")
    ignores_the_flag: bool = option(False, "Never switch checkpointing on.")


class Stack(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 4)) for _ in range(BLOCKS)
        )
        self.gradient_checkpointing = recomputes
        self._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    def forward(self, rows, midway):
        rows = self.norm(rows)
        for place, block in enumerate(self.blocks):
            rows = self._gradient_checkpointing_func(block, rows) if self.gradient_checkpointing else block(rows)
            if place == BLOCKS // 2:
                midway(rows)
        return rows


def main(options):
    with Run(options) as run:
        run.plan(torch.utils.data.TensorDataset(torch.randn(8, 4)))
        model = Stack(options.gradient_checkpointing and not options.ignores_the_flag)
        weights = Weights(model=model)
        if options.critic:
            critic = weights.add("critic", nn.Linear(4, 1))
            run.add_optimizer("critic", torch.optim.Adam(critic.parameters()))
        run.prepare(weights)
        mean, passes = run.keep("mean", torch.zeros(4)), []

        def run_out(half):
            if options.runs_out == f"{half} {len(passes)}" and run.ranks.index == run.ranks.count - 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        def midway(rows):
            run_out("forward")
            rows.register_hook(lambda _: run_out("backward"))

        def loss_of(batch):
            passes.append(None)
            mean.lerp_(batch[0].mul_(2).mean(0), 0.5)
            made = model(batch[0].repeat(512 if run.step + 1 >= options.grows_at > 0 else 256, 1), midway)
            loss = (made - mean - model.norm.running_mean).square().mean()
            return {"loss": loss - critic(made).mean(), "critic_loss": critic(made).mean()} if options.critic else loss

        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            step.figures["tensor_bytes"] = step.earlier_peak_gb * 1e9
            run.update()
        run.save_result()


if __name__ == "__main__":
    run_script(main, Options, __doc__)
