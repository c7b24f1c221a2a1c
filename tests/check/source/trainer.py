"""A small trainer with each fault that reading finds. The tests edit it, mend it and run it."""

# ruff: noqa: PTH103, PTH118, PTH208
import argparse
import os
import shutil

import torch
from accelerate import Accelerator


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base = torch.nn.Linear(4, 4).requires_grad_(False)
        self.adapter = torch.nn.Linear(4, 4)

    def forward(self, rows):
        return self.base(rows) + self.adapter(rows)


def main(args):
    torch.manual_seed(0)
    accelerator = Accelerator(mixed_precision=args.mixed_precision)
    dtype = torch.float32
    if accelerator.mixed_precision == "fp16":
        dtype = torch.float16
    elif accelerator.mixed_precision == "bf16":
        dtype = torch.bfloat16
    left = Tower()
    right = Tower()
    left.to(dtype)
    right.to(dtype)
    if args.mixed_precision == "fp16":
        for model in (left, right):
            for param in model.parameters():
                if param.requires_grad:
                    param.data = param.data.float()

    def save(models, weights, folder):
        for model in models:
            if isinstance(model, type(accelerator.unwrap_model(left))):
                torch.save(model.state_dict(), f"{folder}/left.pt")
            elif isinstance(model, type(accelerator.unwrap_model(right))):
                torch.save(model.state_dict(), f"{folder}/right.pt")
        weights.clear()

    def load(models, folder):
        while models:
            model = models.pop()
            if isinstance(model, type(accelerator.unwrap_model(left))):
                model.load_state_dict(torch.load(f"{folder}/left.pt", weights_only=True))
            elif isinstance(model, type(accelerator.unwrap_model(right))):
                model.load_state_dict(torch.load(f"{folder}/right.pt", weights_only=True))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    trained = filter(lambda p: p.requires_grad, [*left.parameters(), *right.parameters()])
    optimizer = torch.optim.AdamW(trained)
    loader = torch.utils.data.DataLoader(torch.arange(6.0), shuffle=True)
    left, right, optimizer, loader = accelerator.prepare(left, right, optimizer, loader)

    os.makedirs(args.output_dir, exist_ok=True)
    step = first_epoch = 0
    if args.resume:
        accelerator.load_state(os.path.join(args.output_dir, f"checkpoint-{args.resume}"))
        step = args.resume
        first_epoch = step // len(loader)
    for epoch in range(first_epoch, 9):
        for batch in loader:
            print("sample", epoch, int(batch))
            accelerator.backward(right(left(batch.expand(4) / 100)).square().mean() / 100)
            accelerator.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % 2 == 0:
                # Make room.
                if args.keep:
                    found = [name for name in os.listdir(args.output_dir) if name.startswith("checkpoint")]
                    found = sorted(found, key=lambda name: int(name.split("-")[1]))
                    for name in found[: max(0, len(found) - args.keep + 1)]:
                        shutil.rmtree(os.path.join(args.output_dir, name))

                path = os.path.join(args.output_dir, f"checkpoint-{step}")
                accelerator.save_state(path)
            if step == args.steps:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--mixed_precision", default=None)
    parser.add_argument("--output_dir", default="out")
    for flag in ("--steps", "--resume", "--keep"):
        parser.add_argument(flag, type=int)
    main(parser.parse_args())
