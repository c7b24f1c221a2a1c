"""The runs whose losses are recorded, on models and data that no release of a library can change."""

import json
import zlib

import numpy as np
import torch

from tests.support.image_models import sd3_pipeline, sd_pipeline, sdxl_pipeline, write_pictures
from tests.support.speech import tiny_parler, write_clips
from tests.support.training import as_flags

IMAGES = {"resolution": 16, "train_batch_size": 2, "max_train_steps": 4, "checkpointing_steps": 2, "eval_steps": 4}
IMAGES |= {"crop_places": 0}
SAMPLES = {"validation_prompt": "a picture", "num_validation_images": 1, "validation_inference_steps": 2}
# By script: the base model, and flags that reach as much of it as they can.
RUNS = {
    "train_text_to_image_lora": ("sd", SAMPLES | {"random_flip": True, "snr_gamma": 5, "noise_offset": 0.1}),
    "train_text_to_image": ("sd", SAMPLES | {"use_ema": True, "dream_training": True, "input_perturbation": 0.1}),
    "train_text_to_image_lora_sdxl": ("sdxl", SAMPLES | {"train_text_encoder": True, "caption_dropout": 0.3}),
    "train_dreambooth_lora_sd3": (
        "sd3",
        SAMPLES
        | {"train_text_encoder": True, "text_encoder_lr": 1e-3, "lora_blocks": 1, "instance_prompt": "a sks thing"}
        | {"with_prior_preservation": True, "class_prompt": "a thing", "num_class_images": 2}
        | {"max_sequence_length": 77, "caption_files": False},
    ),
    "run_parler_tts_training": ("parler", {"use_lora": True, "warmup_ratio": 0.3, "do_train": True, "do_eval": True}),
}


def with_weights_from_names(pipeline):
    """The libraries are free to change how they initialise a model."""
    for role, model in pipeline.components.items():
        for name, weight in model.named_parameters() if isinstance(model, torch.nn.Module) else ():
            name = f"{role}.{name}".replace("text_model.", "")
            values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
            if weight.dim() > 1:
                values /= weight[0].numel() ** 0.5
            else:
                values = values / 10 + name.endswith("weight")
            weight.data.copy_(torch.from_numpy(values))
    return pipeline


def write_inputs(folder):
    for name, build in (("sd", sd_pipeline), ("sdxl", sdxl_pipeline), ("sd3", sd3_pipeline)):
        with_weights_from_names(build()).save_pretrained(folder / name)
    tiny_parler(folder / "parler")
    write_clips(folder / "clips")
    table = write_pictures(folder / "pictures") / "metadata.jsonl"
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    table.write_text(
        "".join(json.dumps(row | {"lq_file_name": row["file_name"], "weight": 0.5}) + "\n" for row in rows)
    )
    return folder


def arguments(script, inputs, output, **changes):
    base, settings = RUNS[script]
    if base == "parler":
        usual = {"model_name_or_path": inputs / base, "per_device_train_batch_size": 2, "max_steps": 4, "save_steps": 2}
        usual |= {"train_dataset_name": inputs / "clips", "eval_dataset_name": write_clips(output / "held-out", 2)}
    else:
        usual = IMAGES | {"pretrained_model_name_or_path": inputs / base}
        usual |= {"instance_data_dir" if base == "sd3" else "train_data_dir": inputs / "pictures"}
        usual |= {"class_data_dir": output / "class-images"} if base == "sd3" else {}
    common = {"output_dir": output, "learning_rate": 1e-3, "seed": 1, "report_to": "none"}
    return as_flags(usual | common | settings | changes)
