"""Open the base model that the options name, in whichever form it comes, if it is of the script's family."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from steadytrain.core.console import first_few, say
from steadytrain.core.data.cache import cache_root
from steadytrain.core.errors import InputError
from steadytrain.core.models.pretrained import locate_model
from steadytrain.diffusion.options import BaseModelOptions
from steadytrain.diffusion.pretrained.pipeline import MODEL_FLAG, PretrainedPipeline, import_pipeline_class
from steadytrain.diffusion.pretrained.single_file import OTHER_PARTS, SingleFile, SingleFileLayout
from steadytrain.diffusion.pretrained.unpacking import convert_single_file

Family = Any  # families/ builds on this folder, and so cannot be imported here
CONFIG_FLAG = "--single_file_config"
# A pipeline with such a word in its name is another way to sample from the text-to-image model.
_WAYS_OF_SAMPLING = re.compile("Img2Img|ControlNet(Union)?|Adapter|[PS]AG|Panorama|KDiffusion|LongPromptWeighting|Safe")
NO_SCRIPT_FILLS_THEM = (
    "No script here trains inpainting, depth or editing models: they need an edited one that fills the other channels."
)


def open_pipeline(model: Family, families: Collection[type[Family]]) -> PretrainedPipeline:
    """`families` are those to whose scripts the user of another model can be sent."""
    options, family, role = model.options, type(model), model.denoiser_role
    source, file = locate_model(options.pretrained_model_name_or_path, MODEL_FLAG), None
    label = f"{MODEL_FLAG}: {options.pretrained_model_name_or_path}"
    if isinstance(source, Path) and source.is_file():
        options.note_unused("on a single file", "variant")
        file = SingleFile(source)
        layout = _own_layout(file, model, families)
        if layout.parts:
            source, file = _unpack(file, layout, model), None
        else:
            source = _home_of_other_parts(file, layout, options)
            label = f"{CONFIG_FLAG}: {options.single_file_config}"
    else:
        options.note_unused("unless the model is a single file", "single_file_config")
    if isinstance(source, Path):
        options.note_unused("on a local model", "revision")

    pipeline = PretrainedPipeline(options, source, role, model.separate_vae(), file)
    # The class does not matter to a run that began on this model, or to a script that fills its further channels.
    is_meant = family.fits(pipeline.classes) and (
        options.base_is_recorded
        or pipeline.index.get("_class_name") in family.other_pipelines
        or (model.extra_channels and _takes_extra_channels(pipeline))
    )
    if not is_meant and not _is_of(family, pipeline):
        other = next((other for other in families if _is_of(other, pipeline)), None)
        hint = other and f"It looks like {other.title}: use {other.script_for(pipeline.classes)}."
        raise InputError(f"{label} is no {family.title} model. {hint or _no_script_for(pipeline)}")
    for part in filter(pipeline.has, (role, *family.text_encoder_roles)):
        pipeline.require_readable(part)
    if file:
        file.require_size_of(pipeline.on_meta(role), options.single_file_config)
    return pipeline


def family_of_base(options: BaseModelOptions, families: Collection[type[Family]]) -> type[Family]:
    source = locate_model(options.pretrained_model_name_or_path, MODEL_FLAG)
    if isinstance(source, Path) and source.is_file():
        file = SingleFile(source)
        family = _family_of_file(file, families)
        # A lone transformer does not show whether it is an editing model. Its config does.
        if family and (family.single_file.parts or not options.single_file_config):
            return family
        if not options.single_file_config:
            raise InputError(_unknown_layout(file))
        source = locate_model(options.single_file_config, CONFIG_FLAG)
    pipeline = PretrainedPipeline(options, source, "")
    if (family := next((family for family in families if _is_of(family, pipeline)), None)) is None:
        names = ", ".join(family.name for family in families)
        raise InputError(f"{MODEL_FLAG}: {source} is no model of the families {names}. {_no_script_for(pipeline)}")
    return family


def require_input_channels(pipeline: PretrainedPipeline, given: int, extra: int = 0) -> None:
    if (taken := pipeline.config(pipeline.denoiser).get("in_channels")) not in (None, given, given + extra):
        raise InputError(
            f"{MODEL_FLAG}: its {pipeline.denoiser} takes {taken} channels, and this script gives {given + extra}. "
            f"{NO_SCRIPT_FILLS_THEM}"
        )


def _is_of(family: type[Family], pipeline: PretrainedPipeline) -> bool:
    """The class alone would not do: Kolors calls itself SDXL. Nor would the parts: an editing model has the same."""
    name = str(pipeline.index.get("_class_name", family.pipeline_class))
    return family.pipeline_class in (name, _WAYS_OF_SAMPLING.sub("", name)) and family.fits(pipeline.classes)


def _takes_extra_channels(pipeline: PretrainedPipeline) -> bool:
    config = pipeline.config(pipeline.denoiser)
    return config.get("in_channels") != (config.get("out_channels") or config.get("in_channels"))


def _no_script_for(pipeline: PretrainedPipeline) -> str:
    encoders = [kind for role, kind in pipeline.classes.items() if role.startswith("text_encoder")]
    reader = f" that reads text with {' and '.join(encoders)}" if encoders else ""
    return f"It is a {pipeline.index.get('_class_name', 'pipeline')}{reader}, for which there is no trainer here."


def _family_of_file(file: SingleFile, families: Collection[type[Family]]) -> type[Family] | None:
    return next((family for family in families if family.single_file and family.single_file.fits(file)), None)


def _own_layout(file: SingleFile, model: Family, families: Collection[type[Family]]) -> SingleFileLayout:
    own, found = type(model), _family_of_file(file, [type(model), *families])
    if found is None or found.single_file is None:
        layout = own.single_file
        # A transformer may also bear diffusers' names, and then its size tells whether it is the config's.
        if layout and not layout.parts and model.options.single_file_config and not file.holds(*layout.foreign_marks):
            return layout
        raise InputError(_unknown_layout(file))
    if (extra := found.single_file.extra_channels(file)) and not model.extra_channels:
        raise InputError(f"{file.path} takes {extra} channels beside its latents. {NO_SCRIPT_FILLS_THEM}")
    found.single_file.declared_schedule(file)  # which refuses what that family's script would
    if found is not own:
        raise InputError(f"{file.path} is a {found.title} model. Train it with {found.script}.")
    return found.single_file


def _unknown_layout(file: SingleFile) -> str:
    return (
        f"{file.path} is in the original layout of no model that has a trainer here; it holds "
        f"{first_few(list(file.shapes), 2)}. If it is one part of a diffusers folder, give the folder that holds "
        "model_index.json."
    )


def _unpack(file: SingleFile, layout: SingleFileLayout, model: Family) -> Path:
    options = model.options
    is_said = options.single_file_config or "prediction_type" in layout.declared_schedule(file)
    may_be_either = layout.predicts_either and layout.predicts_either(file) and not layout.extra_channels(file)
    # A run that has recorded this file and no answer was trained as the official config says, and goes on so.
    if may_be_either and not (is_said or options.prediction_type or options.base_is_recorded):
        raise InputError(
            f"{file.path} does not say what it predicts, and models of its kind differ. Add --prediction_type "
            'v_prediction if it comes from the 768-pixel model, or epsilon if from the 512-pixel "base" model.'
        )
    kind, cache = import_pipeline_class(model.pipeline_class), cache_root(options)
    return convert_single_file(file, kind, layout, options.single_file_config, cache, options.hub_token)


def _home_of_other_parts(file: SingleFile, layout: SingleFileLayout, options: BaseModelOptions) -> Path | str:
    if not options.single_file_config:  # a base model and its distilled or editing sibling have the very same layers
        example = f", such as {layout.usual_config}" if layout.usual_config else ""
        raise InputError(
            f"{file.path} gives only the transformer, and does not say which model it comes from. Name that model's "
            f"repository or diffusers folder with {CONFIG_FLAG}{example}."
        )
    if file.begins(*OTHER_PARTS):
        say(f"Only the transformer is read from {file.path.name}. The other parts are {options.single_file_config}'s.")
    return locate_model(options.single_file_config, CONFIG_FLAG)
