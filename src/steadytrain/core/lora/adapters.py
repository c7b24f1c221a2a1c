"""LoRA adapters on models known by role: attaching, first values, saving and strict loading."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

from steadytrain.core.checkpoints.format import Checkpoint
from steadytrain.core.console import first_few, say
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.lora.base_lora import FrozenUpdate, hook_base_lora, read_base_lora
from steadytrain.core.lora.format import (
    ADAPTER_FILE,
    ADAPTER_KEY,
    AdapterFile,
    canonical_adapter_key,
    layer_patterns,
    read_adapter,
    refuse_earlier_result,
    write_adapter,
)
from steadytrain.core.lora.forward import fold_adapters
from steadytrain.core.lora.layers import adaptable_layers, expand_layer_presets, layer_shapes, layers_ending_in, lies_in
from steadytrain.core.lora.merging import fitted_layers
from steadytrain.core.models.precision import keep_trainable_in_float32
from steadytrain.core.models.weights import EXTRA_FILE, Weights, copy_strictly, read_extra_weights
from steadytrain.core.options.shared import AdapterOptions, RunOptions
from steadytrain.core.randomness import seeded_generator


class Adapters(Weights):
    """The adapters of a run. Create this before the models load: it checks the checkpoint and `--init_lora` first.

    A trainer that gives `translate`, from other tools' names to its own, can also continue layers of several ranks.
    """

    def __init__(
        self,
        options: AdapterOptions,
        seed: int,
        resumed: Checkpoint | None = None,
        translate: Callable[[AdapterFile], AdapterFile] | None = None,
    ) -> None:
        self.options, self.seed, self.models = options, seed, {}
        self.fresh_roles: Collection[str] = ()  # roles that may start afresh although the run resumes
        self._unused_layers: set[str] = set()
        if options.quantize_base not in (None, "fp8"):
            import_extra("bitsandbytes", "--quantize_base")

        self.start: AdapterFile | None = None  # what the adapters continue from
        self._resuming = resumed is not None
        try:
            if source := resumed.path if resumed else options.init_lora:
                self.start = read_adapter(Path(source).expanduser())
                output = Path(options.output_dir).resolve() if isinstance(options, RunOptions) else None
                if self.start.path.parent.resolve() != output:
                    refuse_earlier_result(self.start.path)
                if translate:
                    self.start = translate(self.start)
                elif len(_ranks_and_alphas(self.start)) > 1:
                    raise InputError("its layers differ in rank or alpha")
                self._agree_with(self.start)
        except InputError as error:
            context = f"Cannot resume from {resumed.path}" if resumed else "Cannot continue from --init_lora"
            raise InputError(f"{context}: {error}.") from error
        self.base = read_base_lora(options, translate)
        self._frozen_updates: list[FrozenUpdate] = []

    @property
    def alpha(self) -> float:
        return self.options.lora_alpha or self.options.rank

    def check_fit(self, role: str, on_meta: Callable[[str], torch.nn.Module], chosen: Sequence[str] = ()) -> None:
        """Try `--lora_layers` and the saved adapters on the weightless model that `on_meta` builds for the role."""
        if not (chosen or self.start or self.base):
            return
        shapes = layer_shapes(model := on_meta(role))
        layers_ending_in(shapes, expand_layer_presets(chosen, model, shapes), role, strict=True)
        for adapter in filter(None, (self.start, self.base)):  # a script may yet add layers to the loaded model
            fitted_layers(adapter, role, shapes, allow_missing=True)

    def attach(
        self,
        role: str,
        model: torch.nn.Module,
        layers: Sequence[str],
        chosen: Sequence[str] | None = None,
        unused: Collection[str] = (),
        within: Collection[str] = (),
    ) -> None:
        """Freeze the model and adapt the layers whose names end in `chosen`.

        Without a choice, the layers are those of the adapter that the run continues from, or else `layers`.
        With `--init_lora`, a choice adds to those of the file.
        `unused` names modules that cannot reach the loss; nothing in them is adapted. `within` names the only modules
        in which anything is.
        """
        allowed = [name for name in adaptable_layers(model) if not within or lies_in(name, within)]
        candidates = {name: canonical_adapter_key(f"{role}.{name}") for name in allowed}
        for name in [name for name in candidates if lies_in(name, unused)]:
            self._unused_layers.add(candidates.pop(name))
        chosen = chosen and expand_layer_presets(chosen, model, candidates)
        names = layers_ending_in(candidates, chosen or layers, role, strict=bool(chosen))
        saved = set(self.start.layers(role)) if self.start else set()
        saved_names = [name for name, key in candidates.items() if key in saved]
        if chosen and self.options.init_lora:
            names = [name for name in candidates if name in names or name in saved_names]
        elif not chosen and not within and self.start and saved_names and saved_names != names:
            say(f"The {role} keeps the {len(saved_names)} adapted layers of {self.start.path}.")
            names = saved_names

        options, start = self.options, self.start
        kept = {name: candidates[name] for name in saved_names if name in names}
        config = LoraConfig(
            r=options.rank,
            lora_alpha=self.alpha,
            rank_pattern=layer_patterns({name: start.rank(key) for name, key in kept.items() if start}, options.rank),
            alpha_pattern=layer_patterns({name: start.alphas[key] for name, key in kept.items() if start}, self.alpha),
            lora_dropout=options.lora_dropout,
            use_dora=options.use_dora,
            target_modules=names,
        )
        if self.base:
            self._frozen_updates += hook_base_lora(self.base, role, model)
        # What is trainable in a model that was loaded frozen, the script has made so.
        unfrozen = [item for item in model.parameters() if item.requires_grad and vars(model).get("_loaded_frozen")]
        inject_adapter_in_model(config, model.requires_grad_(False))
        for parameter in unfrozen:
            parameter.requires_grad_(True)
        keep_trainable_in_float32(model)
        fold_adapters(model)
        vars(model)["_hf_peft_config_loaded"] = True  # without which the model's own `disable_adapters` refuses
        for name in names:
            self._initialise(model.get_submodule(name), candidates[name])
        self.models[role] = model
        if self.start and not self._resuming:
            self._continue_from(self.start, role)

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return {canonical_adapter_key(name): parameter for name, parameter in super().parameters().items()}

    def move_to(self, device: torch.device, leaving: Collection[torch.nn.Module] = ()) -> None:
        super().move_to(device, leaving)
        for update in self._frozen_updates:
            update.move_to(device)

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Open a block in which the models compute without their adapters. `--base_lora` counts as their base."""
        # peft's own switch would also decide what is trainable. Nothing is checkpointed meanwhile, as it would be
        # recomputed in the backward pass, when the adapters are on again.
        with contextlib.ExitStack() as restore:
            for module in (module for model in self.models.values() for module in model.modules()):
                if isinstance(module, LoraLayer):
                    restore.callback(setattr, module, "_disable_adapters", module.disable_adapters)
                    module._disable_adapters = True
                elif torch.is_grad_enabled() and getattr(module, "gradient_checkpointing", False):
                    restore.callback(setattr, module, "gradient_checkpointing", True)
                    vars(module)["gradient_checkpointing"] = False
            yield

    def adapter_tensors(self) -> dict[str, torch.nn.Parameter]:
        """Return what the adapter file holds, whatever else a script trains or has frozen."""
        models = self.models.items()
        named = (item for role, model in models for item in model.named_parameters(role) if ".lora_" in item[0])
        keyed = ((canonical_adapter_key(name), parameter) for name, parameter in named)
        return {key: parameter for key, parameter in keyed if ADAPTER_KEY.fullmatch(key)}

    def saved_parameters(self) -> set[torch.nn.Parameter]:
        return set(self.adapter_tensors().values())

    def require_roles(
        self, roles: Collection[str], text_encoders: Collection[str] = ("text_encoder", "text_encoder_2")
    ) -> None:
        """Check that the run trains all that the adapter holds, and on a resume that it holds all the run trains.

        `text_encoders` are those that `--train_text_encoder` would add.
        """
        for adapter in filter(None, (self.start, self.base)):
            if untrained := [role for role in adapter.roles if role not in roles]:
                can_add = set(untrained) <= set(text_encoders) and not getattr(self.options, "train_text_encoder", True)
                remedy = "Add --train_text_encoder." if can_add else "Is it from another trainer?"
                raise InputError(f"{adapter.path} adapts {first_few(untrained)}, which this run does not. {remedy}")
        if self.start is None:
            return
        absent = [role for role in roles if role not in self.start.roles and role not in self.fresh_roles]
        if absent and self._resuming:
            raise InputError(
                f"{self.start.path} has no adapter for {first_few(absent)}. Resume with the flags that it was "
                "trained with, or start a new run from it with --init_lora."
            )

    def save(self, folder: Path) -> None:
        self.save_adapter(folder)
        super().save(folder)

    def load(self, folder: Path) -> None:
        self.load_adapter(folder)
        super().load(folder)

    def start_afresh(self) -> None:
        """With `--init_lora`, what was trained beside that adapter continues too."""
        self.require_roles(self.models)
        if self.start and (saved := read_extra_weights(self.start.path.parent)):
            try:
                copy_strictly({name: item for name, item in self.extra_tensors().items() if name in saved}, saved)
            except InputError as error:
                raise InputError(
                    f"Cannot continue from {self.start.path.with_name(EXTRA_FILE)}, beside --init_lora: {error}. "
                    "To take the adapter alone, copy it to another folder."
                ) from error

    def save_adapter(self, folder: Path) -> None:
        alphas = self.start.alphas if self.start else None
        write_adapter(folder / ADAPTER_FILE, self.adapter_tensors(), self.options.rank, self.alpha, alphas)

    def load_adapter(self, folder: Path) -> None:
        saved = self.start if self.start and self.start.path.parent == folder else read_adapter(folder)
        targets = self.adapter_tensors()
        targets = {key: tensor for key, tensor in targets.items() if key.partition(".")[0] not in self.fresh_roles}
        copy_strictly(targets, self._in_use(saved))

    def upstream_order(self, group_sizes: Sequence[int]) -> list[str | None]:
        """Upstream optimizes role after role, and within a role follows the order of the model's modules."""
        saved = self.start.alphas if self.start else {}
        order: list[str | None] = []
        for place, (role, model) in enumerate(self.models.items()):
            if role in self.fresh_roles:
                order += [None] * sum(group_sizes[place : place + 1])
            for name, _ in model.named_modules(prefix=role):
                if (layer := canonical_adapter_key(name)) in saved:
                    order += [f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"]
        return order

    def _agree_with(self, adapter: AdapterFile) -> None:
        """Refuse another rank, alpha or kind. With `--init_lora`, what the flags leave open comes from the file."""
        options = self.options = copy.copy(self.options)
        vars(options).update(_settings_not_given(options, adapter))
        if adapter.uses_dora and any(len(adapter.tensors_of(layer)) < 3 for layer in adapter.alphas):
            raise InputError("only some of its layers use DoRA")
        if (options.rank, self.alpha) in _ranks_and_alphas(adapter) and options.use_dora == adapter.uses_dora:
            return
        for name, theirs in _adapter_settings(adapter).items():
            ours = self.alpha if name == "lora_alpha" else getattr(options, name)
            if ours != theirs:
                raise InputError(f"it was trained with {options.flag(name)} {theirs}, and this run asks for {ours}")

    def _initialise(self, layer: LoraLayer, key: str) -> None:
        """Draw the down-projection from (seed, layer); the up-projection stays zero."""
        down = layer.lora_A["default"].weight
        with torch.no_grad():
            down.copy_(torch.randn(down.shape, generator=seeded_generator(self.seed, key)) / self.options.rank)
        # Under autocast, peft's float32 copy of each input would only be cast back again.
        layer.cast_input_dtype_enabled = False

    def _continue_from(self, adapter: AdapterFile, role: str) -> None:
        saved = {key: tensor for key, tensor in self._in_use(adapter).items() if key.startswith(f"{role}.")}
        try:
            copy_strictly({key: tensor for key, tensor in self.parameters().items() if key in saved}, saved)
        except InputError as error:
            raise InputError(f"Cannot continue from --init_lora {adapter.path}: {error}.") from error
        say(f"The {role} continues from {adapter.path}." if saved else f"The {role} gets a new adapter.")

    def _in_use(self, adapter: AdapterFile) -> dict[str, torch.Tensor]:
        """Leave out layers that cannot reach the loss. Upstream adapts them, to no effect."""
        tensors = adapter.tensors.items()
        return {key: tensor for key, tensor in tensors if key.rpartition(".lora_")[0] not in self._unused_layers}


def settings_from_init_lora(options: AdapterOptions, resumed: Checkpoint | None) -> dict[str, Any]:
    """Return the options that `--init_lora` decides. What is wrong with its file is for `Adapters` to report."""
    with contextlib.suppress(InputError):
        if options.init_lora:
            return _settings_not_given(
                options, read_adapter(Path(resumed.path if resumed else options.init_lora).expanduser())
            )
    return {}


def _ranks_and_alphas(adapter: AdapterFile) -> set[tuple[int, float]]:
    return {(adapter.rank(layer), alpha) for layer, alpha in adapter.alphas.items()}


def _adapter_settings(adapter: AdapterFile) -> dict[str, Any]:
    """Where the layers differ, each keeps its own, and the flags stand for the largest."""
    rank, alpha = max(_ranks_and_alphas(adapter))
    return {"rank": rank, "lora_alpha": alpha, "use_dora": adapter.uses_dora}


def _settings_not_given(options: AdapterOptions, adapter: AdapterFile) -> dict[str, Any]:
    settings = _adapter_settings(adapter).items() if options.init_lora else ()
    return {name: value for name, value in settings if name not in options.given and not options.changed(name)}


def split_commas(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]
