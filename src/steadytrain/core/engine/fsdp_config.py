"""Read accelerate's `fsdp_config`, which its launcher hands over in the environment."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from torch.nn import Module

from steadytrain.core.console import say
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.errors import InputError
from steadytrain.core.launcher import local_process_count

FSDP_SWITCH = "ACCELERATE_USE_FSDP"

# FSDP1's names, in the order of their numbers. FSDP2 has a mesh and `reshard_after_forward` in their place.
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
# For each setting: the values that ask for nothing, and what is said of any other.
REFUSED_FSDP_SETTINGS = {
    "offload_params": (("false",), "Set it to false, and use more devices or --gradient_checkpointing."),
    "activation_checkpointing_offload": (("false",), "Set it to false."),
}
UNUSED_FSDP_SETTINGS = {
    "backward_prefetch": ((), "FSDP2 prefetches by itself"),
    "forward_prefetch": (("false",), "FSDP2 prefetches by itself"),
    "use_orig_params": (("true",), "FSDP2 never flattens parameters"),
    "sync_module_states": (("true",), "the ranks always start from the same weights"),
    "cpu_ram_efficient_loading": (("false",), "each rank reads the model on the host, and then keeps its part"),
    "state_dict_type": (("full_state_dict",), "checkpoints are always whole, so that any set-up can resume them"),
}


class FsdpConfig(NamedTuple):
    reshard_after_forward: bool = True
    activation_checkpointing: bool = False
    block_classes: tuple[str, ...] = ()  # without them or a size, the blocks are those that the models name
    block_size: int | None = None
    ignored_modules: str | None = None  # a regular expression for their names
    is_hybrid: bool = False  # whether each machine shards a copy of its own

    def mesh_shape(self, ranks: Ranks) -> dict[str, int]:
        """Return the number of ranks along each of the mesh's dimensions. All ranks must call."""
        if not self.is_hybrid:
            return {"shard": ranks.count}
        local, *others = set(ranks.gather(local_process_count()))
        if others or ranks.count % local:
            raise InputError("HYBRID_SHARD needs the same number of processes on each machine. Or use FULL_SHARD.")
        return {"replicate": ranks.count // local, "shard": local}

    def blocks(self, model: Module) -> list[Module]:
        """List the parts of a model that are gathered one at a time, inner ones first."""
        found: list[Module] = []

        def loose_size(module: Module) -> int:
            """Count the parameters that lie in no block."""
            if hasattr(module, "base_layer"):  # peft reads the weights of an adapted layer's parts without a call
                size = sum(item.numel() for item in module.parameters())
            else:
                size = sum(item.numel() for item in module.parameters(False)) + sum(map(loose_size, module.children()))
            is_named = type(module).__name__ in self.block_classes
            is_chosen = is_named if self.block_size is None else size >= self.block_size
            if size and is_chosen and module is not model and type(module).forward is not Module.forward:
                found.append(module)
                return 0
            return size

        # FSDP prefetches in the order of earlier calls. That is the same on all ranks only if the model ends each.
        return found if loose_size(model) else found[:-1]

    def ignored(self, model: Module) -> list[Module]:
        pattern = self.ignored_modules
        return [module for name, module in model.named_modules() if pattern and re.fullmatch(pattern, name)]

    def fitted_to(self, models: Sequence[Module]) -> Self:
        """Check the names, and fill in the blocks. A model that names none may be built of another's."""
        classes = {type(module).__name__ for model in models for module in model.modules()}
        for name in self.block_classes:
            if name not in classes:
                close = "".join(f" Did you mean {known}?" for known in difflib.get_close_matches(name, classes, n=1))
                raise InputError(
                    f"fsdp_transformer_layer_cls_to_wrap: the model has no {name}.{close} Without that setting, its "
                    "own blocks are used."
                )
        if self.ignored_modules and not any(map(self.ignored, models)):
            raise InputError(f"fsdp_ignored_modules: no module's whole name matches {self.ignored_modules!r}.")
        lists = (getattr(model, name, None) for model in models for name in ("_repeated_blocks", "_no_split_modules"))
        named = tuple(name for names in lists for name in names or ())
        return self._replace(block_classes=self.block_classes or named)


def read_fsdp_config() -> FsdpConfig:
    """Refuse the settings that cannot be honoured, and name those that make no difference."""
    given = {
        name.removeprefix("FSDP_").lower(): value.strip()
        for name, value in os.environ.items()
        if name.startswith("FSDP_") and value.strip().lower() not in ("", "none")
    }
    if given.get("version") != "2":
        raise InputError("FSDP1 is not supported. Set fsdp_version: 2 in fsdp_config, or launch with --fsdp_version 2.")
    for name, (harmless, remedy) in REFUSED_FSDP_SETTINGS.items():
        if name in given and given[name].lower() not in harmless:
            raise InputError(f"fsdp_{name}: {given[name]} is not supported. {remedy}")
    for name, (usual, reason) in UNUSED_FSDP_SETTINGS.items():
        if name in given and given[name].lower() not in usual:
            say(f"fsdp_{name} has no effect: {reason}.")
    try:
        re.compile(given.get("ignored_modules", ""))
    except re.error as error:
        raise InputError(f"fsdp_ignored_modules must be a regular expression: {error}.") from error
    if given.get("reshard_after_forward", "").upper() in STRATEGIES:  # where `accelerate config` puts it for FSDP1
        given["sharding_strategy"] = given.pop("reshard_after_forward")
    strategy = _fsdp_strategy(given.get("sharding_strategy", "FULL_SHARD"))
    return FsdpConfig(
        _fsdp_truth(given, "reshard_after_forward", True) and strategy not in ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2"),
        _fsdp_truth(given, "activation_checkpointing", False),
        *_fsdp_wrapping(given),
        given.get("ignored_modules"),
        strategy.startswith("HYBRID"),
    )


def _fsdp_strategy(value: str) -> str:
    by_number = {str(number): name for number, name in enumerate(STRATEGIES, 1)}
    strategy = by_number.get(value, value.upper().removeprefix("_"))
    if strategy not in STRATEGIES or strategy == "NO_SHARD":
        raise InputError(
            f"fsdp_sharding_strategy: {value} is not supported. Use FULL_SHARD or HYBRID_SHARD, or launch without FSDP."
        )
    return strategy


def _fsdp_truth(given: Mapping[str, str], name: str, default: bool) -> bool:
    if (value := given.get(name, str(default)).lower()) not in ("true", "false"):
        raise InputError(f"fsdp_{name} must be true or false, not {given[name]}.")
    return value == "true"


def _fsdp_wrapping(given: Mapping[str, str]) -> tuple[tuple[str, ...], int | None]:
    policy = given.get("auto_wrap_policy", "TRANSFORMER_BASED_WRAP").upper()
    classes = tuple(re.findall(r"\w+", given.get("transformer_cls_to_wrap", "")))
    size = given.get("min_num_params", str(10**8))  # the launcher's default
    if policy == "TRANSFORMER_BASED_WRAP":
        if size not in ("0", str(10**8)):
            say("fsdp_min_num_params has no effect without fsdp_auto_wrap_policy: SIZE_BASED_WRAP.")
        return classes, None
    if policy != "SIZE_BASED_WRAP":
        raise InputError(
            f"fsdp_auto_wrap_policy: {policy} is not supported, as the model must be gathered in parts. "
            "Use TRANSFORMER_BASED_WRAP or SIZE_BASED_WRAP."
        )
    if not size.isdecimal():
        raise InputError(f"fsdp_min_num_params must be a whole number, not {size}.")
    if classes:
        say("fsdp_transformer_layer_cls_to_wrap has no effect with fsdp_auto_wrap_policy: SIZE_BASED_WRAP.")
    return (), int(size)
