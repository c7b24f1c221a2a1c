"""The trained weights on their way into and out of checkpoints, each of which is a whole, loadable model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadytrain.core.checkpoints.format import OPTIMIZER_FILE
from steadytrain.core.errors import InputError
from steadytrain.core.lora.adapters import Adapters
from steadytrain.core.lora.format import ADAPTER_FILE, canonical_adapter_key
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
        self.models = adapters.models if adapters and adapters.models else {PARLER_ROLE: model}
        self._saved_order: list[str] = []

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        named = super().parameters()
        return {canonical_adapter_key(name): item for name, item in named.items()} if self.adapters else named

    def saved_parameters(self) -> set[torch.nn.Parameter]:
        return self.adapters.saved_parameters() if self.adapters else set(self._trained_in_base().values())

    def trained(self) -> dict[str, Tensor]:
        """Return the adapter's tensors, or without one those of the model's file that are trained."""
        if self.adapters:
            return {key.removeprefix(f"{PARLER_ROLE}."): item for key, item in self.adapters.adapter_tensors().items()}
        return self._trained_in_base()

    def _trained_in_base(self) -> dict[str, Any]:
        named = ((name.replace(".base_layer.", "."), item) for name, item in self.model.named_parameters())
        return {name: item for name, item in named if item.requires_grad and name in self.base}

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.adapters:
            self.adapters.save_adapter(folder)
        changed = self._trained_in_base() | (self.merged(self.adapters) if self.adapters else {})
        self.model.assets.write(folder, self.base | changed)

    def merged(self, adapters: Adapters) -> dict[str, Tensor]:
        """The adapted layers' weights with their updates added, in float32 and without touching the live ones."""
        tensors = {name: tensor.detach().cpu().float() for name, tensor in self.trained().items()}
        base = self.base | {name: item.detach().cpu() for name, item in self._trained_in_base().items()}
        merged = {}
        for layer in (name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")):
            update = tensors[f"{layer}.lora_B.weight"] @ tensors[f"{layer}.lora_A.weight"]
            weight = base[f"{layer}.weight"].float() + update * (adapters.alpha / adapters.options.rank)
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
        changing = {name.replace(".lora_A.", ".") for name in trained} | self._trained_in_base().keys()
        for name, tensor in self.base.items():
            if name in changing or "embed_positions" in name:
                continue
            if name not in saved or not torch.equal(saved.pop(name).float(), tensor.float()):
                raise InputError(
                    f"its {name} is not that of --model_name_or_path, and this run does not train it. Resume with the "
                    "model and the --freeze_text_encoder that it was trained with"
                )
        super().load(folder)
        if self.adapters:
            self.adapters.load_adapter(folder)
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
