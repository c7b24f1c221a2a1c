"""What an image trainer needs."""

# A script takes these from here, so that steadytrain is imported before diffusers: see core/import_guard.py.
from diffusers.training_utils import compute_dream_and_update_latents, compute_loss_weighting_for_sd3

from steadytrain.diffusion.card import CardText
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.data.contact_sheet import write_contact_sheet
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.dry_run import with_memory_forecast
from steadytrain.diffusion.encoders.latents import LatentSpace
from steadytrain.diffusion.encoders.text import BlockwiseTextEncoder, CachedTextEncoder
from steadytrain.diffusion.encoders.vae import encode_safely
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.families.flux import Flux1
from steadytrain.diffusion.families.flux2_klein import Flux2Klein, Flux2KleinOptions
from steadytrain.diffusion.families.flux_kontext import Flux1Kontext, Flux1KontextOptions
from steadytrain.diffusion.families.qwen_image import QwenImage
from steadytrain.diffusion.families.sd import SD
from steadytrain.diffusion.families.sd3 import SD3, SD3Options
from steadytrain.diffusion.families.sdxl import SDXL, SDXLOptions, SDXLWithEDM
from steadytrain.diffusion.families.z_image import ZImage
from steadytrain.diffusion.finish import finish_image_run
from steadytrain.diffusion.kohya.names import KohyaLayout, KohyaNames, OriginalLayer
from steadytrain.diffusion.objectives import (
    FlowOptions,
    denoising_target,
    draw_flow_levels,
    draw_noise,
    edm_terms,
    min_snr_weights,
    split_prediction,
    squared_error,
)
from steadytrain.diffusion.options import (
    BaseModelOptions,
    ImageAdapterOptions,
    ImageOptions,
    TextEncoderOptions,
    TextToImageOptions,
)
from steadytrain.diffusion.pretrained.modulation import ModulationOptions
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout
from steadytrain.diffusion.trainers.controlnet import ControlNetOptions, ControlNetSource
from steadytrain.diffusion.trainers.dreambooth import DreamBoothOptions, open_dreambooth_data
from steadytrain.diffusion.trainers.editing import EditingOptions, editing_card, open_edit_data, open_validation_sources
from steadytrain.diffusion.trainers.flow_dreambooth import FlowDreamBoothOptions
from steadytrain.diffusion.trainers.paired import PairedImageOptions, open_validation_images
from steadytrain.diffusion.trainers.text_to_image import open_text_to_image_data
from steadytrain.diffusion.validation import Validator
from steadytrain.diffusion.weights import ModelWeights, PipelineWeights

__all__ = [
    "SD",
    "SD3",
    "SDXL",
    "BaseModelOptions",
    "BlockwiseTextEncoder",
    "CachedTextEncoder",
    "CardText",
    "ControlNetOptions",
    "ControlNetSource",
    "DreamBoothOptions",
    "EditingOptions",
    "Family",
    "FlowDreamBoothOptions",
    "FlowOptions",
    "Flux1",
    "Flux1Kontext",
    "Flux1KontextOptions",
    "Flux2Klein",
    "Flux2KleinOptions",
    "ImageAdapterOptions",
    "ImageBatch",
    "ImageData",
    "ImageOptions",
    "KohyaLayout",
    "KohyaNames",
    "LatentSpace",
    "ModelWeights",
    "ModulationOptions",
    "OriginalLayer",
    "PairedImageOptions",
    "PipelineWeights",
    "QwenImage",
    "SD3Options",
    "SDXLOptions",
    "SDXLWithEDM",
    "SingleFileLayout",
    "TextEncoderOptions",
    "TextToImageOptions",
    "Validator",
    "ZImage",
    "compute_dream_and_update_latents",
    "compute_loss_weighting_for_sd3",
    "denoising_target",
    "draw_flow_levels",
    "draw_noise",
    "editing_card",
    "edm_terms",
    "encode_safely",
    "finish_image_run",
    "min_snr_weights",
    "open_dreambooth_data",
    "open_edit_data",
    "open_text_to_image_data",
    "open_validation_images",
    "open_validation_sources",
    "split_prediction",
    "squared_error",
    "with_memory_forecast",
    "write_contact_sheet",
]
