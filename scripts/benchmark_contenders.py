"""Who runs against whom, and with which command line."""

from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

OURS = "steadytrain"
PEERS = ("diffusers", "sd-scripts", "parler-tts")
# sd-scripts cannot narrow its choice of layers to ours, so ours is widened to match.
SD_SCRIPTS_LAYERS = "to_q,to_k,to_v,to_out.0,proj_in,proj_out,ff.net.0.proj,ff.net.2"
PARLER_DTYPES = {"no": "float32", "bf16": "bfloat16"}


class Contender(NamedTuple):
    tool: str
    workload: str
    script: str  # within the tool's checkout
    flags: list[str]


class Comparison(NamedTuple):
    title: str
    ours: str
    theirs: str
    of_memory: bool = False
    target: float | None = None


COMPARISONS = [
    Comparison("SD LoRA step", "sd", "sd, diffusers", target=1.6),
    Comparison("SD LoRA step, same layers as sd-scripts", "sd wide", "sd wide, sd-scripts", target=1.1),
    Comparison("SD3 LoRA step with captions", "sd3", "sd3, diffusers", target=1.25),
    Comparison("SD3 peak memory", "sd3", "sd3, diffusers", of_memory=True, target=0.6),
    Comparison("SD LoRA peak memory", "sd", "sd, diffusers", of_memory=True, target=0.9),
    Comparison("Parler step", "parler", "parler, parler-tts", target=1.15),
    Comparison("SD LoRA step with `--no_cache`", "sd uncached", "sd, diffusers"),
]


def contenders(options: Namespace, folders: dict[str, Path], steps: int) -> dict[str, Contender]:
    """Wherever a peer takes the same flags as we do, both get the very same list."""
    image_flags = {"train_batch_size": 1, "max_train_steps": steps, "mixed_precision": options.precision, "seed": 0}
    sd_model = {"pretrained_model_name_or_path": folders["sd"] / "model", "resolution": options.sd_resolution}
    sd = as_flags(**image_flags, **sd_model, train_data_dir=folders["sd"] / "photos", center_crop=True, rank=4)
    sd_scripts = as_flags(
        **image_flags,
        **sd_model,
        train_data_dir=folders["sd"] / "subsets",
        tokenizer_cache_dir=folders["sd"] / "tokenizers",
        network_module="networks.lora",
        network_dim=4,
        network_train_unet_only=True,
        cache_latents=True,
        sdpa=True,
        optimizer_type="AdamW",
        optimizer_args="fused=True",
        max_data_loader_n_workers=0,  # with cached latents there is nothing for workers to do
    )
    sd3 = as_flags(
        **image_flags,
        pretrained_model_name_or_path=folders["sd3"] / "model",
        resolution=options.sd3_resolution,
        dataset_name=folders["sd3"] / "photos",
        caption_column="text",
        instance_prompt="a photo",
        center_crop=True,
        rank=4,
    )
    # One batch holds all the clips, so the trainers see the same batches however they shuffle.
    parler = as_flags(
        model_name_or_path=folders["parler"] / "model",
        save_to_disk=folders["parler"] / "clips",
        per_device_train_batch_size=4,
        max_steps=steps,
        dtype=PARLER_DTYPES[options.precision],
        do_train=True,
        overwrite_output_dir=True,
        freeze_text_encoder=True,
        attn_implementation="sdpa",
        report_to="tensorboard",
        seed=0,
    )
    sd_script = "examples/text_to_image/train_text_to_image_lora.py"
    sd3_script = "examples/dreambooth/train_dreambooth_lora_sd3.py"
    return {
        "sd": Contender(OURS, "sd", sd_script, sd),
        "sd, diffusers": Contender("diffusers", "sd", sd_script, sd),
        "sd uncached": Contender(OURS, "sd", sd_script, [*sd, "--no_cache"]),
        "sd wide": Contender(OURS, "sd", sd_script, [*sd, f"--lora_layers={SD_SCRIPTS_LAYERS}"]),
        "sd wide, sd-scripts": Contender("sd-scripts", "sd", "train_network.py", sd_scripts),
        "sd3": Contender(OURS, "sd3", sd3_script, sd3),
        "sd3, diffusers": Contender("diffusers", "sd3", sd3_script, sd3),
        "parler": Contender(OURS, "parler", "examples/text_to_speech/run_parler_tts_training.py", parler),
        "parler, parler-tts": Contender("parler-tts", "parler", "training/run_parler_tts_training.py", parler),
    }


def as_flags(**settings: object) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]
