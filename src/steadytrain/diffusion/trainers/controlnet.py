"""A ControlNet's flags, and where its first weights come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import diffusers
import torch

from steadytrain.core.cards import public_name
from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import Ignored, option
from steadytrain.diffusion.card import CardText, base_loading
from steadytrain.diffusion.families.sd import SD
from steadytrain.diffusion.pretrained.placement import load_trainable
from steadytrain.diffusion.trainers.paired import PairedImageOptions

CONTROLNET_FLAG = "--controlnet_model_name_or_path"
HINT_ENCODER_WIDTHS = (16, 32, 96, 256)  # each after the first halves the hint
SHARED_WITH_THE_UNET = ("in_channels", "block_out_channels", "layers_per_block", "cross_attention_dim")


@dataclass(kw_only=True)
class ControlNetOptions(PairedImageOptions):
    """The ControlNet."""

    FLAG_NAMES: ClassVar[Mapping[str, str]] = {"caption_dropout": "proportion_empty_prompts"}
    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = {
        "set_grads_to_none": Ignored("gradients are always freed after a step")
    }

    controlnet_model_name_or_path: str | None = option(None, "A ControlNet to start from, instead of the UNet.")
    tokenizer_name: str | None = option(None, "A tokenizer to use instead of the base model's own.")


class ControlNetSource:
    """Creating one reads only configs, and refuses a ControlNet that does not fit the base model."""

    def __init__(self, model: SD) -> None:
        self._model, pipeline = model, model.pipeline
        options: ControlNetOptions = model.options
        if options.tokenizer_name:
            pipeline.take_from("tokenizer", options.tokenizer_name, "--tokenizer_name")
            words, known = len(pipeline.tokenizer("tokenizer")), pipeline.config("text_encoder")["vocab_size"]
            if words > known:
                raise InputError(f"--tokenizer_name has {words:,} tokens, and the text encoder knows {known:,}.")
        if start := options.controlnet_model_name_or_path:
            pipeline.take_from("controlnet", start, CONTROLNET_FLAG, diffusers.ControlNetModel)
            self._require_fit(pipeline.config("controlnet"), pipeline.config(model.denoiser_role))
        # A checkpoint takes the place of the first weights, so a resume must notice that others are named.
        model.runtime.weight_files["controlnet"] = lambda: pipeline.weight_files("controlnet") if start else []

    @property
    def card(self) -> CardText:
        model, side = self._model, self._model.options.resolution
        parts = {"controlnet": "diffusers.ControlNetModel.from_pretrained(THIS_REPOSITORY, torch_dtype=dtype)"}
        lines = ["from PIL import Image, ImageDraw"]
        if name := model.options.tokenizer_name:
            lines.append("from transformers import AutoTokenizer")
            parts["tokenizer"] = f"AutoTokenizer.from_pretrained({public_name(name)!r})"
        lines += [
            "",
            f'hint = Image.new("RGB", ({side}, {side}))  # a circle here; best is a hint like those of the training',
            f'ImageDraw.Draw(hint).circle(({side // 2}, {side // 2}), {side // 4}, outline="white")',
            base_loading(model, model.controlnet_pipeline_class, **parts),
        ]
        return CardText("A ControlNet", ("controlnet",), "\n".join(lines), ", image=hint")

    def load(self) -> Any:
        """Return the ControlNet in float32, with every weight trainable."""
        model = self._model
        if model.options.controlnet_model_name_or_path:
            controlnet = load_trainable(model.runtime, model.pipeline, "controlnet")
        else:
            say("The ControlNet starts from the UNet's weights.")
            unet = model.pipeline.load(model.denoiser_role, torch.float32)  # half precision would round them
            widths = HINT_ENCODER_WIDTHS[: model.space.downscale.bit_length()]
            controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=widths)
        if model.options.gradient_checkpointing:
            controlnet.enable_gradient_checkpointing()
        return model.runtime.place(controlnet)

    def _require_fit(self, config: Mapping[str, Any], unet: Mapping[str, Any]) -> None:
        if (kind := config.get("_class_name")) != "ControlNetModel":
            raise InputError(f"{CONTROLNET_FLAG} holds a {kind}, not a ControlNetModel.")
        theirs = {name: config.get(name) for name in SHARED_WITH_THE_UNET}
        theirs["downscaling"] = 2 ** (len(config.get("conditioning_embedding_out_channels", HINT_ENCODER_WIDTHS)) - 1)
        ours = {**unet, "downscaling": self._model.space.downscale}
        for name, value in theirs.items():
            if value != ours.get(name, value):
                raise InputError(
                    f"{CONTROLNET_FLAG} is for another base model: its {name} is {value}, and this one's {ours[name]}."
                )
