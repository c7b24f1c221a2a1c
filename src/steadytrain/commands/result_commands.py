"""The arguments of `steadytrain sample` and `steadytrain export`. torch is imported only once one of them runs."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

# They say how the base model is read, and win over what the run has recorded.
MODEL_FLAGS = {
    "revision": (str, "branch, tag or commit of a model on the Hub"),
    "variant": (str, "which of the model's weight files to read, such as fp16"),
    "single_file_config": (str, "Hub name or folder with the configs for a single-file model"),
    "pretrained_vae_model_name_or_path": (str, "a VAE to use instead of SDXL's own"),
    "prediction_type": (str, "epsilon or v_prediction, for SD and SDXL"),
    "cache_dir": (str, "folder for downloads and encoded prompts"),
}
TEXT_FLAGS = {
    "clip_skip": (int, "SD reads its text encoder at this layer from the end; 1 is the last"),
    "max_token_length": (int, "tokens of a prompt that SD and SDXL read: 75, 150 or 225"),
    "max_sequence_length": (int, "tokens of a prompt that the other families read"),
}


def add_result_commands(commands: Any) -> None:
    _add_sample(commands)
    _add_export(commands)


def _add_sample(commands: Any) -> None:
    parser = commands.add_parser(
        "sample",
        help="draw a picture with a run's weights, or a grid across checkpoints or strengths",
        description="Draw with an adapter or a trained model. Settings that are not given are those of the run's "
        "validation. Several weights, strengths, seeds or prompts give a labelled grid. A run may still be training.",
    )
    add, side = parser.add_argument, _number(int, 1, 16384)
    add("weights", type=Path, nargs="+", help="output folders, checkpoints, best/ folders or adapter files")
    add("--prompt", action="append", required=True, help="what to draw; repeat the flag for several")
    add("--output", type=Path, required=True, metavar="FILE.png", help="where to write the picture")
    add("--checkpoints", action="store_true", help="draw every step of which an output folder has weights")
    add("--strength", type=_number(float, -100, 100), nargs="+", help="1 is as trained, and 0 the base model")
    add("--seed", type=_number(int, 0, 2**64 - 1), nargs="+", default=[0], help="default: 0")
    add("--steps", "--num_inference_steps", type=_number(int, 1, 10_000), help="denoising steps")
    add("--negative_prompt", help="what guidance steers away from; '' drops the run's")
    add("--guidance_scale", type=_number(float, 0, 1000), help="the strength of guidance")
    add("--width", type=side, help="in pixels; one side alone gives a square")
    add("--height", type=side)
    add("--image", type=Path, help="the hint for a ControlNet")
    add("--device", help="such as cpu or cuda:1; default: the GPU, if there is one")
    add("--mixed_precision", choices=("no", "fp16", "bf16"), help="default: the run's, and no on a CPU")
    add("--quantize_base", choices=("nf4", "int8", "fp8"), help="hold the base model in few bits, to save memory")
    _add_base_model(parser, MODEL_FLAGS | TEXT_FLAGS)
    parser.set_defaults(run=_sample)


def _add_export(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="write an adapter for ComfyUI and A1111, or a whole pipeline",
        description="Write an adapter in kohya's format, or with --merge into a copy of its base model. "
        "The checkpoint of a whole denoiser becomes a pipeline.",
    )
    add = parser.add_argument
    add("weights", type=Path, help="an adapter file, an output folder, a checkpoint or a best/ folder")
    add("destination", type=Path, nargs="?", help="a new folder for a pipeline; else kohya/<name>.safetensors")
    add("--precision", choices=("fp32", "fp16", "bf16"), help="default: as the adapter is, and fp32 for a pipeline")
    add("--trigger", help="the words that call the adapter up, for its header; default: the run's")
    add("--family", help="the base model's family, for an adapter that does not show it, such as sdxl or flux")
    add("--merge", action="store_true", help="write the base model with the adapter added to its weights")
    add("--strength", type=_number(float, -100, 100), help="at which to merge; default: 1, as trained")
    _add_base_model(parser, MODEL_FLAGS)
    parser.set_defaults(run=_export)


def _add_base_model(parser: argparse.ArgumentParser, flags: dict[str, Any]) -> None:
    group = parser.add_argument_group("base model", "Each defaults to what the run has recorded.")
    names = ("--pretrained_model_name_or_path", "--base_model")
    group.add_argument(*names, metavar="MODEL", help="a Hub name, a pipeline folder or one .safetensors file")
    for name, (kind, text) in flags.items():
        group.add_argument(f"--{name}", type=kind, help=text)


def _number(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            whole = "whole " * (kind is int)
            raise argparse.ArgumentTypeError(f"takes a {whole}number from {least} to {most}, not {text!r}")
        return value

    return parse


def _given_model_options(options: argparse.Namespace) -> dict[str, Any]:
    names = ("pretrained_model_name_or_path", *MODEL_FLAGS, *TEXT_FLAGS)
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def _sample(options: argparse.Namespace) -> None:
    from steadytrain.commands.sample import write_samples

    write_samples(options, _given_model_options(options))


def _export(options: argparse.Namespace) -> None:
    from steadytrain.commands.export import write_export

    write_export(options, _given_model_options(options))
