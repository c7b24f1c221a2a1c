"""FLUX.1: a flow transformer that reads T5's tokens and CLIP's pooled vector, and may be told a guidance."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.text import CachedTextEncoder, Encoded
from steadytrain.diffusion.families.flow import FlowFamily, pack_tokens, position_ids, token_counts, unpack_tokens
from steadytrain.diffusion.generation import Distillation
from steadytrain.diffusion.kohya.flow_models import FLUX_LAYOUT
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout


def pooled_vector(model: Any, tokens: Tensor) -> Encoded:
    return (model(tokens).pooler_output,)


class Flux1(FlowFamily):
    name, title, script = "flux", "FLUX.1", "train_dreambooth_lora_flux.py"
    pipeline_class, denoiser_class = "FluxPipeline", "FluxTransformer2DModel"
    text_encoder_roles, clip_roles = ("text_encoder", "text_encoder_2"), ("text_encoder",)
    kohya = FLUX_LAYOUT
    lora_layers: ClassVar[tuple[str, ...]] = (
        *("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2"),  # the image's stream
        *("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"),  # the text's
        *("ff_context.net.0.proj", "ff_context.net.2"),
    )
    single_file = SingleFileLayout(
        marks=("double_blocks.0.img_mod.lin.", "vector_in."),
        foreign_marks=("distilled_guidance_layer.", "controlnet"),  # the first is Chroma's
        first_and_last=("img_in.weight", "final_layer.linear.weight"),
        usual_config="black-forest-labs/FLUX.1-dev",
    )

    def has_guidance_input(self) -> bool:
        return bool(self.config.get("guidance_embeds"))

    def find_distillation(self) -> Distillation | None:
        """That is schnell. Copies of dev whose guidance input was trained away still shift their schedule."""
        is_shifted = self.scheduler.config.use_dynamic_shifting or self.scheduler.config.shift != 1
        return None if is_shifted or self.has_guidance_input() else Distillation(4, {})

    def guidance_argument(self, has_negative_prompt: bool) -> str:
        """The guidance input stands for a second pass of the model, and only a real one reads a negative prompt."""
        return "guidance_scale" if self.has_guidance_input() and not has_negative_prompt else "true_cfg_scale"

    def text_encoders(self) -> list[CachedTextEncoder]:
        t5 = self.t5_encoder("text_encoder_2", self.options.max_sequence_length)
        return [t5, self.text_encoder("text_encoder", pooled_vector)]

    def encode_text(self, captions: Sequence[str]) -> dict[str, Tensor]:
        (pooled,), (tokens,) = (self.encoders[role](captions) for role in self.text_encoder_roles)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def predict(
        self,
        noisy: Tensor,
        level: Tensor,
        text: dict[str, Tensor],
        batch: ImageBatch,
        sources: Tensor | None = None,
        **extra: Any,
    ) -> Tensor:
        ids = position_ids(noisy.device, 1, *token_counts(noisy))
        tokens, image_ids = self.append_sources(pack_tokens(noisy), ids, sources)
        tokens = self.denoiser(
            tokens,
            timestep=level,
            guidance=level.new_full(level.shape, self.options.guidance_scale) if self.has_guidance_input() else None,
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
            img_ids=image_ids,
            txt_ids=image_ids.new_zeros(text["prompt_embeds"].shape[1], 3),
            **extra,
        ).sample
        return unpack_tokens(tokens[:, : len(ids)], noisy.shape[2])
