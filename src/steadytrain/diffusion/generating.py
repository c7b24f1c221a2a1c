"""Draw pictures with the models that are already in memory."""

import inspect
from collections.abc import Sequence
from typing import Any

from PIL import Image

from steadytrain.core.randomness import seeded_generator
from steadytrain.core.stages import stage
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.latents import LatentCodec
from steadytrain.diffusion.prompts import Prompts


class Painter:
    """Runs the stock pipeline's denoising loop between our own text encoding and VAE decoding."""

    def __init__(self, base: BaseModel, denoiser: Any, prompts: Prompts, codec: LatentCodec, **scheduling: Any) -> None:
        self._base, self._denoiser, self._prompts, self._codec = base, denoiser, prompts, codec
        self._scheduling = scheduling

    @stage("generating images")
    def paint(self, prompt: str, seeds: Sequence[int], steps: int) -> list[Image.Image]:
        """Draw one picture a seed, at the size that the model was made for."""
        output = self._pipeline()(
            **self._prompts.pipeline_arguments([prompt] * len(seeds)),
            generator=[seeded_generator(seed) for seed in seeds],
            num_inference_steps=steps,
            output_type="latent",
        )
        return self._codec.decode(output.images)

    def _pipeline(self) -> Any:
        base = self._base
        parameters = inspect.signature(base.pipeline_class).parameters
        parts: dict[str, Any] = {name: None for name, item in parameters.items() if item.default is item.empty}
        parts["unet" if "unet" in parts else "transformer"] = self._denoiser
        parts["scheduler"] = base.scheduler(**self._scheduling)
        if "requires_safety_checker" in parameters:
            parts["requires_safety_checker"] = False
        pipeline = base.pipeline_class(**parts)
        pipeline.vae_scale_factor = base.downscale
        pipeline.set_progress_bar_config(disable=True)
        return pipeline
