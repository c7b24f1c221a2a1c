"""The trained weights on their way into and out of checkpoints, each of which `from_pretrained` loads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadytrain.core.checkpoints.format import OPTIMIZER_FILE
from steadytrain.core.errors import InputError
from steadytrain.core.lora.adapters import Adapters
from steadytrain.core.lora.format import ADAPTER_FILE, canonical_adapter_key
from steadytrain.core.lora.merging import merged_layer
from steadytrain.core.models.weights import Weights, copy_strictly
from steadytrain.parler.modeling.assets import T5_EMBEDDING_ALIAS, VOICE_FILE, network_tensors, uncompiled_names
from steadytrain.parler.modeling.loading import base_reference, holds_only_an_adapter
from steadytrain.parler.modeling.merging import PARLER_ROLE, base_digest
from steadytrain.parler.modeling.model import ParlerTTS
from steadytrain.parler.modeling.tensors import PretrainedFiles
from steadytrain.parler.options.trainer import ParlerOptions

NAME_THE_BASE = "Name the model that the run started from, and not one into which the adapter is already merged"
PARLER_LORA_LAYERS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")


class ParlerWeights(Weights):
    """Frozen tensors are saved from `base`, the starting model's file: in memory they may be rounded, or gone."""

    _is_exporting = False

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
        if not self.adapters:
            self.model.assets.write(folder, self.base | self._trained_in_base())
            return
        self.adapters.save_adapter(folder)
        options, base = self.adapters.options, {"digest": base_digest(self.base)}
        if isinstance(options, ParlerOptions) and options.adapter_only_checkpoints and not self._is_exporting:
            self.model.assets.write_settings(folder, base | base_reference(options.model_files))
        else:  # this may be published, and so names no folder
            self.model.assets.write(folder, self.base | self._trained_in_base() | self.merged(self.adapters), base)

    def export(self, folder: Path) -> None:
        self._is_exporting = True
        try:
            super().export(folder)
        finally:
            self._is_exporting = False

    def merged(self, adapters: Adapters) -> dict[str, Tensor]:
        """The adapted layers' weights with their updates added, in float32 and without touching the live ones."""
        tensors = {name: tensor.detach().cpu().float() for name, tensor in self.trained().items()}
        base = self.base | {name: item.detach().cpu() for name, item in self._trained_in_base().items()}
        layers = (name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight"))
        scale = adapters.alpha / adapters.options.rank
        return {f"{layer}.weight": merged_layer(base[f"{layer}.weight"], tensors, layer, scale) for layer in layers}

    def load(self, folder: Path) -> None:
        if not self.adapters and (folder / ADAPTER_FILE).exists() and (folder / OPTIMIZER_FILE).exists():
            raise InputError("it was trained with --use_lora, and this run is not")
        if self.adapters and holds_only_an_adapter(str(folder)):
            recorded = PretrainedFiles(str(folder.absolute())).read_json(VOICE_FILE).get("base", {})
            if recorded.get("digest") != base_digest(self.base):
                raise InputError(f"its adapter was not trained on --model_name_or_path. {NAME_THE_BASE}")
            super().load(folder)
            self.adapters.load_adapter(folder)
        else:
            self._load_whole(folder)

    def _load_whole(self, folder: Path) -> None:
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
                raise InputError(f"its adapter was not trained on the {name} of --model_name_or_path. {NAME_THE_BASE}")

    def upstream_order(self, group_sizes: Sequence[int]) -> list[str]:
        """parler-tts hands its optimizer every tensor, frozen or not, in the order in which it also saves them."""
        return [f"{PARLER_ROLE}.{name}" for name in self._saved_order]
