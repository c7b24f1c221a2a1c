"""The trained weights on their way into and out of checkpoints, each of which is a whole, loadable model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from steadytrain.core.checkpoints.format import OPTIMIZER_FILE
from steadytrain.core.errors import InputError
from steadytrain.core.lora.adapters import Adapters
from steadytrain.core.lora.format import ADAPTER_FILE
from steadytrain.core.models.weights import Weights, copy_strictly
from steadytrain.parler.modeling.assets import T5_EMBEDDING_ALIAS, network_tensors, uncompiled_names
from steadytrain.parler.modeling.model import ParlerTTS
from steadytrain.parler.modeling.tensors import PretrainedFiles

PARLER_ROLE = "parler"
PARLER_LORA_LAYERS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")


class ParlerWeights(Weights):
    """Frozen tensors are saved from `base`, the starting model's file: in memory they may be rounded, or gone."""

    def __init__(self, model: ParlerTTS, base: dict[str, Tensor], adapters: Adapters | None = None) -> None:
        self.model, self.base, self.adapters = model, network_tensors(base), adapters
        self.models = {PARLER_ROLE: model}
        self._saved_order: list[str] = []

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return self.adapters.parameters() if self.adapters else super().parameters()

    def trained(self) -> dict[str, Tensor]:
        return {name.removeprefix(f"{PARLER_ROLE}."): tensor for name, tensor in self.parameters().items()}

    def save(self, folder: Path) -> None:
        if self.adapters:
            self.adapters.save(folder)
        changed = self.merged(self.adapters) if self.adapters else self.trained()
        self.model.assets.write(folder, self.base | changed)

    def merged(self, adapters: Adapters) -> dict[str, Tensor]:
        """The adapted layers' weights with their updates added, in float32 and without touching the live ones."""
        tensors = {name: tensor.detach().cpu().float() for name, tensor in self.trained().items()}
        merged = {}
        for layer in (name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")):
            update = tensors[f"{layer}.lora_B.weight"] @ tensors[f"{layer}.lora_A.weight"]
            weight = self.base[f"{layer}.weight"].float() + update * (adapters.alpha / adapters.options.rank)
            if (magnitude := tensors.get(f"{layer}.lora_magnitude_vector")) is not None:
                weight *= (magnitude / weight.norm(dim=1))[:, None]
            merged[f"{layer}.weight"] = weight
        return merged

    def load(self, folder: Path) -> None:
        if not self.adapters and (folder / ADAPTER_FILE).exists() and (folder / OPTIMIZER_FILE).exists():
            raise InputError("it was trained with --use_lora, and this run is not")
        stored = uncompiled_names(PretrainedFiles(str(folder.absolute())).tensors())
        saved = {name: tensor for name, tensor in network_tensors(stored).items() if "embed_positions" not in name}
        trained = self.trained()
        changing = {name.replace(".lora_A.", ".") for name in trained}
        for name, tensor in self.base.items():
            if name in changing or "embed_positions" in name:
                continue
            if name not in saved or not torch.equal(saved.pop(name).float(), tensor.float()):
                raise InputError(
                    f"its {name} is not that of --model_name_or_path, and this run does not train it. Resume with the "
                    "model and the --freeze_text_encoder that it was trained with"
                )
        if self.adapters:
            self.adapters.load(folder)
            self.require_same_merge(self.adapters, saved)
        else:
            copy_strictly(trained, saved)
        self._saved_order = [name for name in stored if name != T5_EMBEDDING_ALIAS]

    def require_same_merge(self, adapters: Adapters, saved: dict[str, Tensor]) -> None:
        """A merged model has the base's frozen tensors too, so only the adapted layers can tell the two apart."""
        for name, merged in self.merged(adapters).items():
            rounding = 1e-5 * merged.norm() + 1e-2 * (merged - self.base[name]).norm()  # machines differ in it
            if name not in saved or (saved[name] - merged).norm() > rounding:
                raise InputError(
                    f"its adapter was not trained on the {name} of --model_name_or_path. Name the model that the run "
                    "started from, and not a checkpoint or a result, into which the adapter is already merged"
                )

    def upstream_order(self, group_sizes: Sequence[int]) -> list[str]:
        """parler-tts hands its optimizer every tensor, frozen or not, in the order in which it also saves them."""
        return [f"{PARLER_ROLE}.{name}" for name in self._saved_order]
