"""FLUX.1 Kontext: FLUX.1, trained further to read an image behind the one that it draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from steadytrain.core.options.fields import option
from steadytrain.diffusion.encoders.latents import LatentSpace
from steadytrain.diffusion.families.flow import FlowModelOptions
from steadytrain.diffusion.families.flux import Flux1


@dataclass(kw_only=True)
class Flux1KontextOptions(FlowModelOptions):
    """The base model."""

    vae_encode_mode: str = option(
        "mode", "Train on the mode of each image's latents, or on a sample of them.", choices=("sample", "mode")
    )


class Flux1Kontext(Flux1):
    name, title, script = "flux_kontext", "FLUX.1 Kontext", "train_dreambooth_lora_flux_kontext.py"
    pipeline_class, other_pipelines = "FluxKontextPipeline", (Flux1.pipeline_class,)
    options_class = Flux1KontextOptions
    source_mark = 1
    lora_layers = (*Flux1.lora_layers, "proj_mlp")
    single_file = Flux1.single_file and replace(Flux1.single_file, usual_config="black-forest-labs/FLUX.1-Kontext-dev")

    def latent_space(self) -> LatentSpace:
        space = super().latent_space()
        space.is_sampled = self.options.vae_encode_mode == "sample"
        return space

    def generate_with(
        self, denoiser: Any, prompt: str, seeds: Sequence[int], steps: int, **arguments: Any
    ) -> list[Image.Image]:
        size = self.sample_size() | arguments  # which the pipeline would scale to a megapixel
        return super().generate_with(
            denoiser, prompt, seeds, steps, **arguments, max_area=size["height"] * size["width"]
        )
