"""Keeps the import paths of release 0.1 working. Nothing else in the package imports this folder.

scripts/standalone.py reads the two tables too, so they must stay literals.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Each old module, and the one that it has become or the several that now hold its names.
MOVED: dict[str, str | tuple[str, ...]] = {
    "core.adapter_files": "core.lora.format",
    "core.adapters": "core.lora.adapters",
    "core.cache": "core.data.cache",
    "core.checkpoint_format": "core.checkpoints.format",
    "core.checkpointing": "core.checkpoints.manager",
    "core.command_line": ("compat.options", "core.cli.parser", "core.console"),
    "core.compiling": ("core.models.transforms", "compat.core"),
    "core.cpu_kernels": "core.models.cpu_kernels",
    "core.deepspeed_engine": ("core.engine.deepspeed", "compat.core"),
    "core.devices": "core.engine.accelerator",
    "core.divergence": "core.loop.step",
    "core.engine": "core.engine.ddp",
    "core.entry": ("compat.options", "core.cli.parser"),
    "core.folder_walk": "core.data.walk",
    "core.folders": ("core.data.media_folder", "core.data.listing", "core.files"),
    "core.guards": "core.models.nonfinite",
    "core.hub": ("core.tracking.hub", "core.errors"),
    "core.loading": "core.loop.loader",
    "core.metrics_log": "core.tracking.metrics",
    "core.model_source": "core.models.pretrained",
    "core.optimizers": ("core.engine.optimizer", "core.errors"),
    "core.options": "core.cli.options",
    "core.output_folder": "core.checkpoints.folder",
    "core.precision": "core.models.precision",
    "core.quantizing": "core.models.transforms",
    "core.ranks": "core.engine.ranks",
    "core.recomputing": "core.models.transforms",
    "core.reporting": "core.tracking.reporter",
    "core.role_hooks": "core.checkpoints.accelerate_hooks",
    "core.run": ("core.loop.run", "compat.core"),
    "core.run_options": "core.cli.run_options",
    "core.sampling": "core.data.sampler",
    "core.schedule": ("core.engine.optimizer",),
    "core.signals": "core.loop.stopping",
    "core.step": ("core.loop.step", "core.loop.losses"),
    "core.tables": "core.data.tables",
    "core.text_files": "core.text",
    "core.time_limit": "core.loop.stopping",
    "core.tracking": "core.tracking.trackers",
    "core.training_state": ("core.checkpoints.state", "core.checkpoints.progress"),
    "core.weights": "core.models.weights",
    "diffusion.base_model": ("diffusion.pretrained.pipeline", "core.models.pretrained", "compat.images"),
    "diffusion.buckets": "diffusion.data.buckets",
    "diffusion.class_images": ("diffusion.generation.class_images", "compat.images"),
    "diffusion.denoisers": ("diffusion.pretrained.placement", "diffusion.families.sd", "compat.images"),
    "diffusion.frozen": ("diffusion.pretrained.placement", "compat.images"),
    "diffusion.full_weights": ("diffusion.export.pipeline", "compat.images"),
    "diffusion.generating": "compat.images",
    "diffusion.image_batch": "diffusion.data.batch",
    "diffusion.image_data": ("diffusion.data.splits", "compat.images"),
    "diffusion.image_datasets": ("diffusion.data.hf_dataset", "core.data.library"),
    "diffusion.image_files": "diffusion.data.decode",
    "diffusion.image_options": "diffusion.options",
    "diffusion.image_report": "diffusion.data.check",
    "diffusion.image_samples": "diffusion.data.dataset",
    "diffusion.kohya": ("diffusion.export.kohya", "diffusion.families.kohya_export", "compat.images"),
    "diffusion.image_sets": ("diffusion.data.sources", "diffusion.data.folders", "diffusion.data.hf_dataset"),
    "diffusion.latents": ("diffusion.encoders.latents", "compat.images"),
    "diffusion.model_files": "diffusion.pretrained.components",
    "diffusion.objectives": "diffusion.families.sdxl",
    "diffusion.prompts": "compat.images",
    "diffusion.publishing": "diffusion.export.finish",
    "diffusion.safe_vae": "diffusion.encoders.vae",
    "diffusion.sd3_rescue": "diffusion.families.sd3_rescue",
    "diffusion.single_file": ("diffusion.pretrained.single_file", "compat.images"),
    "diffusion.t5_by_blocks": ("diffusion.encoders.blockwise", "compat.images"),
    "diffusion.text_encoders": ("diffusion.encoders.text", "compat.images"),
    "diffusion.validation": ("diffusion.generation.validation", "compat.images"),
    "diffusion.views": ("diffusion.data.crops", "compat.images"),
    "parler.attention": "parler.modeling.attention",
    "parler.audio": "parler.data.audio",
    "parler.checkpoint": "parler.modeling.assets",
    "parler.codec": "parler.modeling.codec",
    "parler.config": "parler.modeling.config",
    "parler.corpus": "parler.data.splits",
    "parler.data_options": "parler.cli.data_options",
    "parler.decoder": "parler.modeling.decoder",
    "parler.encoding": "parler.data.encode",
    "parler.evaluation": "parler.training.evaluation",
    "parler.files": "parler.modeling.tensors",
    "parler.generation": "parler.modeling.generation",
    "parler.inherited_flags": "parler.cli.inherited_flags",
    "parler.inputs": "parler.training.inputs",
    "parler.labels": "parler.modeling.delay_pattern",
    "parler.metrics": ("parler.training.metrics",),
    "parler.model": "parler.modeling.model",
    "parler.options": "parler.cli.options",
    "parler.prepared": "parler.data.prepared",
    "parler.prepared_folder": "parler.data.prepared",
    "parler.samples": "parler.data.dataset",
    "parler.settings": ("parler.training.setup", "compat.speech"),
    "parler.source_reader": "parler.data.sources",
    "parler.sources": ("parler.data.clips", "core.files"),
    "parler.tokenizer": ("parler.modeling.tokenizer", "core.models.pretrained"),
    "parler.weights": "parler.training.weights",
    "examples.dreambooth.train_dreambooth_lora_sd3": ("compat.images", "diffusion.dreambooth"),
    "examples.text_to_speech.run_parler_tts_training": ("parler.training.card", "compat.speech"),
}
# The names that mean something else through those paths.
RENAMED = {
    "Run": "RunWithOpenOptions",
    "Validator": "PainterValidator",
    "ClassImages": "PaintedClassImages",
    "choose_view": "choose_view_with_dice",
    "create_optimizer": "create_optimizer_for_adapters",
    "parse_options": "parse_released_options",
    "run_script": "run_released_script",
    "RateSchedule": "LRSchedule",
    "SpeechJudges": "SpeechMetrics",
    "JUDGE_SETTINGS": "METRIC_MODEL_SETTINGS",
    "judge_source": "metric_model_source",
    "VOCABULARY_NAMES": "VOCABULARY_FILES",
}


class ReleasedModule(ModuleType):
    """Reads and assigns the names that it lacks in the modules that have them now."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [found for found in dir(self) if not found.startswith("_")]
        if home := self._home_of(name):
            return getattr(*home)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and not isinstance(value, ModuleType) and (home := self._home_of(name)):
            return setattr(*home, value)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        names = {name for home in (self, *self._homes()) for name in vars(home)}
        return sorted(names | {old for old, new in RENAMED.items() if new in names})

    def _homes(self) -> list[ModuleType]:
        row = MOVED[self.__name__.partition(".")[2]]
        return [importlib.import_module(f"steadytrain.{home}") for home in ([row] if isinstance(row, str) else row)]

    def _home_of(self, name: str) -> tuple[ModuleType, str] | None:
        is_submodule = "__path__" in vars(self) and PathFinder.find_spec(name, self.__path__)
        if name.startswith("__") or is_submodule:
            return None
        homes = self._homes()
        return next(
            ((home, now) for now in (RENAMED.get(name, name), name) for home in homes if now in vars(home)), None
        )


class _ExtendingLoader(SourceFileLoader):
    """For a module that is still there, or whose name a folder has taken."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        module.__class__ = ReleasedModule


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "steadytrain" or inner not in MOVED:
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _ExtendingLoader(name, spec.origin)
            return spec
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        if isinstance(row := MOVED[module.__name__.partition(".")[2]], str):
            sys.modules[module.__name__] = importlib.import_module(f"steadytrain.{row}")
        else:
            module.__class__ = ReleasedModule
