"""Who runs against whom, and with which command line."""

from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

OURS = "steadytrain"
PEERS = ("diffusers", "sd-scripts", "parler-tts")
# sd-scripts cannot narrow its choice of layers to ours, so ours is widened to match.
SD_SCRIPTS_LAYERS = "to_q,to_k,to_v,to_out.0,proj_in,proj_out,ff.net.0.proj,ff.net.2"
PARLER_DTYPES = {"no": "float32", "bf16": "bfloat16", "fp16": "float16"}
VARIANTS = (
    *("plain", "no_cpu_kernels", "no_cache", "compile", "cuda_graphs", "nf4", "fp8", "fp8_products"),
    *("wide", "random_crops", "phone_photos", "validation", "class_images", "varied_clips"),
    *("fraction", "auto", "offload"),
)
# A run is planned as long as a real one, as that decides what it caches. The probe ends it.
PLANNED_STEPS = 1000
FEW_STEPS: dict[str, object] = {"untimed_steps": 2, "steps": 3}  # for steps that take a CPU up to a minute
FLUX_ON_A_CPU = FEW_STEPS | {"size": "tenth"}


class TableRow(NamedTuple):
    title: str
    contender: str
    settings: dict[str, object]  # they replace those of the command line


TABLE_ROWS = {
    "sd": TableRow("SD 1.5 LoRA, default settings", "sd random_crops", {}),
    "sd-center": TableRow("SD 1.5 LoRA, `--center_crop`", "sd", {}),
    "sd-wide": TableRow("SD 1.5 LoRA, the same layers, centre crops", "sd wide", {}),
    "sd3": TableRow("SD3 LoRA, centre crops", "sd3", FEW_STEPS),
    "flux": TableRow("FLUX.1 LoRA", "flux", FLUX_ON_A_CPU),
    "flux-48gb": TableRow("FLUX.1 LoRA, recomputing as for 48 GB", "flux fraction", FLUX_ON_A_CPU),
    "parler": TableRow("Parler-TTS", "parler", {}),
}


class Contender(NamedTuple):
    tool: str
    workload: str
    script: str  # within the tool's checkout
    flags: list[str]
    variant: str | None = None  # ours have one; a peer runs for those of ours that are `against` it
    against: str | None = None


def contenders(options: Namespace, folders: dict[str, Path]) -> dict[str, Contender]:
    """Wherever a peer takes the same flags as we do, both get the very same list."""
    steps = max(PLANNED_STEPS, options.untimed_steps + options.steps + 1)  # in the last, operators are counted
    image_flags = {
        "train_batch_size": options.batch_size or 1,
        "max_train_steps": steps,
        "mixed_precision": options.precision,
        "seed": 0,
    }
    sd_model = {"pretrained_model_name_or_path": folders["sd"] / "model", "resolution": options.sd_resolution}
    crops = as_flags(**image_flags, **sd_model, train_data_dir=folders["sd"] / "photos", rank=4)
    phone = as_flags(**image_flags, **sd_model, train_data_dir=folders["sd"] / "phone_photos", rank=4)
    sd = [*crops, "--center_crop"]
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
        max_sequence_length=77,  # the default of diffusers' script
        dataset_name=folders["sd3"] / "photos",
        caption_column="text",
        instance_prompt="a photo",
        center_crop=True,
        rank=4,
    )
    # The VAE has no depth to cut. Without --cache_latents it would fill much of diffusers' step, and none of ours.
    flux = as_flags(
        **image_flags,
        pretrained_model_name_or_path=folders["flux"] / "model",
        resolution=options.flux_resolution,
        dataset_name=folders["flux"] / "photos",
        caption_column="text",
        instance_prompt="a photo",
        center_crop=True,
        cache_latents=True,
        rank=4,
    )
    # By default one batch holds all the clips, so the trainers see the same batches however they shuffle.
    parler = as_flags(
        model_name_or_path=folders["parler"] / "model",
        save_to_disk=folders["parler"] / "clips",
        per_device_train_batch_size=options.batch_size or 4,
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
    flux_script = "examples/dreambooth/train_dreambooth_lora_flux.py"
    parler_script = "examples/text_to_speech/run_parler_tts_training.py"
    everyone = {}
    for workload, script, flags, peer, peers_script in (
        ("sd", sd_script, sd, "diffusers", sd_script),
        ("sd3", sd3_script, sd3, "diffusers", sd3_script),
        ("flux", flux_script, flux, "diffusers", flux_script),
        ("parler", parler_script, parler, "parler-tts", "training/run_parler_tts_training.py"),
    ):
        against = f"{workload}, {peer}"
        everyone[workload] = Contender(OURS, workload, script, flags, "plain", against)
        everyone[against] = Contender(peer, workload, peers_script, flags)
        extras = {"no_cpu_kernels": "--no_cpu_kernels", "compile": "--compile", "cuda_graphs": "--compile"}
        if workload != "parler":
            extras |= {"no_cache": "--no_cache", "nf4": "--quantize_base=nf4", "fp8": "--quantize_base=fp8"}
        for variant, flag in extras.items():
            everyone[f"{workload} {variant}"] = Contender(OURS, workload, script, [*flags, flag], variant, against)
    wide = [*sd, f"--lora_layers={SD_SCRIPTS_LAYERS}"]
    samples = as_flags(validation_prompt="a", validation_steps=3, num_validation_images=1, validation_inference_steps=2)
    prior = as_flags(with_prior_preservation=True, class_prompt="a", class_data_dir="class", num_class_images=1)
    recomputing = [*flux, "--gradient_checkpointing"]
    for variant, flags in {
        "fraction": [*flux, f"--gradient_checkpointing_fraction={options.fraction}"],
        "auto": [*flux, "--gradient_checkpointing_fraction=auto"],
        "offload": [*recomputing, "--offload_modulation"],
    }.items():
        against = "flux recomputing, diffusers"
        everyone[f"flux {variant}"] = Contender(OURS, "flux", flux_script, flags, variant, against)
    fp8 = [*flux, "--compile", "--do_fp8_training"]
    varied = [*parler, f"--save_to_disk={folders['parler'] / 'varied_clips'}"]
    return everyone | {
        "flux fp8_products": Contender(OURS, "flux", flux_script, fp8, "fp8_products", "flux compile"),
        "flux recomputing, diffusers": Contender("diffusers", "flux", flux_script, recomputing),
        "parler varied": Contender(OURS, "parler", parler_script, varied, "varied_clips", "parler varied, parler-tts"),
        "parler varied, parler-tts": everyone["parler, parler-tts"]._replace(flags=varied),
        "flux validation": Contender(OURS, "flux", flux_script, [*flux, *samples], "validation", "flux"),
        "flux class_images": Contender(OURS, "flux", flux_script, [*flux, *prior], "class_images"),
        "parler nf4": Contender(OURS, "parler", parler_script, [*parler, "--use_lora", "--quantize_base=nf4"], "nf4"),
        "sd wide": Contender(OURS, "sd", sd_script, wide, "wide", "sd wide, sd-scripts"),
        "sd wide, sd-scripts": Contender("sd-scripts", "sd", "train_network.py", sd_scripts),
        "sd random_crops": Contender(OURS, "sd", sd_script, crops, "random_crops", "sd random_crops, diffusers"),
        "sd random_crops, diffusers": Contender("diffusers", "sd", sd_script, crops),
        "sd phone_photos": Contender(OURS, "sd", sd_script, phone, "phone_photos", "sd random_crops"),
    }


def as_flags(**settings: object) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]
