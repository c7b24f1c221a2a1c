"""Watch what a trainer feeds its models, to check it against computations made without our code."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
from diffusers import SD3Transformer2DModel, UNet2DConditionModel
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain.diffusion.encoders.latents import CachedVAE
from steadytrain.diffusion.families.known import known_families


def watch_passes(monkeypatch):
    """Return a list that gets, for each training pass, the batch, its latents, and the denoiser's call and output."""
    passes, encoded = [], {}
    encode = CachedVAE.encode

    def record_latents(codec, batch):
        encoded.update(batch=batch, latents=encode(codec, batch))
        return encoded["latents"]

    def recording(forward):
        def record_call(model, *args, **kwargs):
            output = forward(model, *args, **kwargs)
            if torch.is_grad_enabled():
                passes.append(
                    SimpleNamespace(**encoded, model=model, args=args, kwargs=kwargs, output=output[0].detach())
                )
            return output

        return record_call

    monkeypatch.setattr(CachedVAE, "encode", record_latents)
    for kind in (UNet2DConditionModel, SD3Transformer2DModel):
        monkeypatch.setattr(kind, "forward", recording(kind.forward))
    return passes


def watch_predictions(monkeypatch):
    """Return a list that gets each training pass of any family, in the convention that they all share."""
    seen, encoded, encode = [], {}, CachedVAE.encode

    def record_latents(codec, batch):
        encoded["latents"] = encode(codec, batch)
        return encoded["latents"]

    def recording(predict):
        def record_call(model, noisy, level, text, batch, **extra):
            output = predict(model, noisy, level, text, batch, **extra)
            if torch.is_grad_enabled():
                call = {"model": model, "noisy": noisy, "level": level, "text": text, "batch": batch}
                seen.append(SimpleNamespace(**encoded, **call, output=output.detach()))
            return output

        return record_call

    monkeypatch.setattr(CachedVAE, "encode", record_latents)
    for family in known_families().values():
        if family.name != "sd":  # which SDXL calls in its turn
            monkeypatch.setattr(family, "predict", recording(family.predict))
    return seen


def count_calls(monkeypatch, owner, method):
    calls, original = [], getattr(owner, method)
    record = calls.append  # the list itself would be part of the cache's keys, as any other value in a closure

    def counted(*args, **kwargs):
        record(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, counted)
    return calls


def count_operators(work):
    """Do the work, and count by name the operators that it dispatches, views aside."""
    counts = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view and "_unsafe_view" not in str(operator):
                counts[str(operator).split(".")[1]] += 1
            return operator(*args, **(kwargs or {}))

    with Counting():
        work()
    return counts


def resized_mirrored_cropped(path, view, method=Image.Resampling.LANCZOS):
    """Do the three steps one after the other, for a square target, and return pixels in [-1, 1]."""
    image, side = Image.open(path).convert("RGB"), view.target[0]
    image = image.resize([side * length // min(image.size) for length in image.size], method)
    if view.flipped:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    image = image.crop((view.left, view.top, view.left + side, view.top + side))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def watch_updates(monkeypatch):
    """Return a list that gets, for each AdamW step, the groups' settings, parameters and copies of the gradients."""
    updates, step = [], torch.optim.AdamW.step

    def record(optimizer, *args, **kwargs):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        updates.append(
            SimpleNamespace(
                groups=[dict(group) for group in optimizer.param_groups],
                dtypes={parameter.dtype for parameter in parameters},
                gradients=[None if parameter.grad is None else parameter.grad.clone() for parameter in parameters],
            )
        )
        return step(optimizer, *args, **kwargs)

    monkeypatch.setattr(torch.optim.AdamW, "step", record)
    return updates
