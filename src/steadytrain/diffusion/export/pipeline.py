"""The weights of full fine-tuning: the denoiser, its EMA, and the pipeline that they end up in."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.models.weights import Weights, copy_strictly, swapped_values
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline


class PipelineWeights(Weights):
    """Checkpoints hold `unet/` and `unet_ema/`. The result is a whole pipeline, with the EMA if there is one."""

    def __init__(self, base: PretrainedPipeline, unet: Any, **scheduling: Any) -> None:
        base.fetch_all()
        self.models = {"unet": unet}
        self._base, self._unet, self._scheduling = base, unet, scheduling
        self._ema: Any = None
        self._offload = False

    def start_ema(self, foreach: bool, offload: bool, from_base: bool) -> None:
        """Keep an exponential moving average. `from_base` starts it at the base model's UNet, not the trained one."""
        device = self._unet.device
        initial = self._base.load("unet", torch.float32) if from_base else self._unet
        self._ema = EMAModel(initial.parameters(), foreach=foreach)
        self._offload = offload and device.type != "cpu"
        self._ema.to("cpu" if self._offload else device)
        if self._offload and device.type == "cuda":
            self._ema.pin_memory()

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """Open a block in which the UNet holds the EMA."""
        if self._ema is None:
            return contextlib.nullcontext()
        # Moving a parameter to another device, even briefly, would cut it off from DDP's hooks.
        values = [shadow.to(self._unet.device) for shadow in self._ema.shadow_params]
        return swapped_values(self._unet.parameters(), values)

    def after_update(self) -> None:
        if self._ema is None:
            return
        resting = self._ema.shadow_params
        if self._offload:
            self._ema.to(self._unet.device, non_blocking=self._unet.device.type == "cuda")
        self._ema.step(self._unet.parameters())
        if self._offload:
            torch._foreach_copy_(resting, self._ema.shadow_params)
            self._ema.shadow_params = resting

    def save(self, folder: Path) -> None:
        self._unet.save_pretrained(folder / "unet")
        if self._ema is not None:
            with self.ema_weights():
                self._unet.save_pretrained(folder / "unet_ema")
            # `EMAModel.from_pretrained` looks for the EMA's settings in the model's config.
            settings = {key: value for key, value in self._ema.state_dict().items() if key != "shadow_params"}
            config = folder / "unet_ema" / "config.json"
            config.write_text(json.dumps(json.loads(config.read_bytes()) | settings, indent=2))

    def load(self, folder: Path) -> None:
        copy_strictly(self._unet.state_dict(), _read_model_folder(folder / "unet"))
        if self._ema is None:
            return
        names = [name for name, _ in self._unet.named_parameters()]
        ema = dict(zip(names, self._ema.shadow_params, strict=True))
        if (folder / "unet_ema").is_dir():
            copy_strictly(ema, _read_model_folder(folder / "unet_ema"))
            self._ema.load_state_dict(json.loads((folder / "unet_ema" / "config.json").read_bytes()))
        else:
            if not (folder / "model_index.json").exists():  # a result's UNet is the EMA
                say(f"{folder} has no unet_ema, so the EMA starts from its UNet.")
            copy_strictly(ema, dict(self._unet.named_parameters()))

    def export(self, folder: Path) -> None:
        self._base.copy_to(folder, leaving_out=("unet", "scheduler"))
        self._base.scheduler(**self._scheduling).save_pretrained(folder / "scheduler")
        with self.ema_weights():
            self._unet.save_pretrained(folder / "unet")


def _read_model_folder(folder: Path) -> dict[str, torch.Tensor]:
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    if not tensors:
        raise InputError(f"it has no weights in {folder.name}/, so it may be from another trainer")
    return tensors
