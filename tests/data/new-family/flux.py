"""A family from outside the package, written on the public API alone: FLUX.1 in short."""

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from steadytrain.api.images import Family


def pooled(model, tokens):
    return (model(tokens).pooler_output,)


def from_patches(tokens, rows):
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (rows, -1)), 2)


class Flux(Family):
    name, title, script = "own_flux", "FLUX.1", "train_flux.py"
    pipeline_class = "FluxPipeline"
    denoiser_role, denoiser_class = "transformer", "FluxTransformer2DModel"
    text_encoder_roles = ("text_encoder", "text_encoder_2")
    lora_layers = ("attn.to_q", "attn.to_v")

    def noise_scheduler(self):
        return FlowMatchEulerDiscreteScheduler.from_config(self.pipeline.config("scheduler"))

    def input_channels(self):
        return 4 * self.space.channels

    @classmethod
    def token_grid(cls, config):
        return 2, None

    def text_encoders(self):
        return [self.t5_encoder("text_encoder_2", 512), self.text_encoder("text_encoder", pooled)]

    def encode_text(self, captions):
        (tokens,), (summary,) = (encoder(captions) for encoder in self.encoders.values())
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": summary}

    def predict(self, noisy, level, text, batch, **extra):
        patches = pixel_unshuffle(noisy, 2)
        places = torch.cartesian_prod(*(torch.arange(side) for side in (1, *patches.shape[2:])))
        velocity = self.denoiser(
            patches.flatten(2).transpose(1, 2),
            timestep=level,
            guidance=torch.ones_like(level),
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
            img_ids=places.to(noisy),
            txt_ids=noisy.new_zeros(text["prompt_embeds"].shape[1], 3),
        ).sample
        return from_patches(velocity, patches.shape[2])

    def generation_arguments(self, captions):
        return self.encode_text(captions) | {"height": self.options.resolution, "width": self.options.resolution}

    def generated_latents(self, output, arguments):
        return from_patches(output, arguments["height"] // self.space.downscale // 2)
