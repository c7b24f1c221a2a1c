"""The weights of a diffusers model that is trained whole: the model, its EMA, and the pipeline that it ends up in."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from steadytrain.core.checkpoints.format import OPTIMIZER_FILE
from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.models.ema import MovingAverage
from steadytrain.core.models.weights import Weights, copy_strictly
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline


class ModelWeights(Weights):
    """Checkpoints hold `<role>/` and `<role>_ema/`. The result is the model's folder, with the EMA if there is one."""

    def __init__(self, role: str, model: Any) -> None:
        self.models, self._role, self._model = {role: model}, role, model
        self._ema: MovingAverage | None = None

    def start_ema(self, foreach: bool = False, offload: bool = False, *, decay: float | None = None) -> None:
        """Keep an exponential moving average, of all that is added too."""
        super().start_ema(decay=decay)
        self._ema = MovingAverage(dict(self._model.named_parameters()), foreach, offload, decay)

    def saved_parameters(self) -> set[torch.nn.Parameter]:
        return set(self._model.parameters())

    def after_update(self) -> None:
        super().after_update()
        if self._ema:
            self._ema.step()

    def start_averages(self) -> None:
        if self._ema and set(self._ema.parameters.values()) != self.saved_parameters():
            raise InputError(f"The script changes the {self._role}'s layers after starting its EMA. Do it before.")
        super().start_averages()

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._model.save_pretrained(folder / self._role)
        if self._ema:
            with self.ema_weights():
                self._model.save_pretrained(folder / f"{self._role}_ema")
            # `EMAModel.from_pretrained` looks for the EMA's settings in the model's config.
            config = folder / f"{self._role}_ema" / "config.json"
            config.write_text(json.dumps(json.loads(config.read_bytes()) | self._ema.settings(), indent=2))

    def load(self, folder: Path) -> None:
        is_result = not (folder / OPTIMIZER_FILE).exists()  # whose model is the EMA
        home = folder / self._role if (folder / self._role).is_dir() or not is_result else folder
        copy_strictly(self._model.state_dict(), read_model_folder(home))
        super().load(folder)
        if self._ema is None:
            return
        if (averaged := folder / f"{self._role}_ema").is_dir():
            saved = read_model_folder(averaged)
            copy_strictly(self._ema.tensors(), {name: saved[name] for name in saved.keys() & self._ema.parameters})
            self._ema.load_settings(json.loads((averaged / "config.json").read_bytes()))
        else:
            if not is_result:
                say(f"{folder} has no {averaged.name}, so the EMA starts from its {self._role}.")
            copy_strictly(self._ema.tensors(), self._ema.parameters)

    def export(self, folder: Path) -> None:
        self._export(folder, folder)

    def _export(self, folder: Path, model_folder: Path) -> None:
        with self.ema_weights():
            self._model.save_pretrained(model_folder)
            super().save(folder)

    def averages(self) -> list[MovingAverage]:
        return super().averages() + ([self._ema] if self._ema else [])


class PipelineWeights(ModelWeights):
    """The result is a whole pipeline around the trained denoiser."""

    def __init__(self, base: PretrainedPipeline, unet: Any, **scheduling: Any) -> None:
        super().__init__(base.denoiser, unet)
        base.fetch_all()
        self._base, self._scheduling = base, scheduling

    def start_ema(
        self, foreach: bool = False, offload: bool = False, from_base: bool = False, *, decay: float | None = None
    ) -> None:
        """`from_base` starts the EMA at the base model's denoiser, not the trained one."""
        super().start_ema(foreach, offload, decay=decay)
        if self._ema and from_base:
            initial = self._base.load(self._role, torch.float32).parameters()
            self._ema.follow(self._model.parameters(), [item.detach().clone() for item in initial])

    def export(self, folder: Path) -> None:
        self._base.copy_to(folder, leaving_out=(self._role, "scheduler"))
        self._base.scheduler(**self._scheduling).save_pretrained(folder / "scheduler")
        self._export(folder, folder / self._role)


def read_model_folder(folder: Path) -> dict[str, torch.Tensor]:
    paths = folder.glob("diffusion_pytorch_model*.safetensors")
    if not (tensors := {name: tensor for path in paths for name, tensor in load_file(path).items()}):
        raise InputError(f"it has no weights in {folder.name}/, so it may be from another trainer")
    return tensors
