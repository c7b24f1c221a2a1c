"""Applying the trainer's flags to the model and to accelerate."""

import math
from dataclasses import replace

from accelerate.utils import DynamoBackend

from steadytrain.core.console import warn
from steadytrain.core.errors import InputError
from steadytrain.core.run import Run
from steadytrain.parler.checkpoint import ParlerAssets
from steadytrain.parler.files import holds_model_weights
from steadytrain.parler.options import ParlerOptions


def read_assets(options: ParlerOptions) -> ParlerAssets:
    """Read the config, the tokenizers and the codec, and check the flags that depend on them."""
    assets = ParlerAssets.read(options.model_files, options.description_tokenizer_name, options.prompt_tokenizer_name)
    assets.tokenizers.both()
    config = assets.config
    if options.codebook_weights:
        config.decoder = replace(config.decoder, codebook_weights=options.codebook_weights)
    for name in ("pad_token_id", "decoder_start_token_id"):
        if (token := getattr(options, name)) is not None:
            if not assets.codec.codebook_size <= token <= config.decoder.vocab_size:
                raise InputError(
                    f"--{name} must lie between {assets.codec.codebook_size} and {config.decoder.vocab_size}, where "
                    f"this model has its special tokens, and {token} does not."
                )
            setattr(config, name, token)
            assets.generation_config[name] = token
    if config.decoder_start_token_id == config.decoder.eos_token_id:
        raise InputError("The decoder would start with its end token. Choose another --decoder_start_token_id.")
    if options.predict_with_generate and options.max_length <= config.decoder.num_codebooks:
        raise InputError(f"--max_length must be above {config.decoder.num_codebooks}, or no audio is generated.")
    if options.feature_extractor_name:
        check_feature_extractor(options.feature_extractor_name, options, assets.codec.sampling_rate)
    return assets


def check_feature_extractor(name: str, options: ParlerOptions, codec_rate: int) -> None:
    """All that it would contribute is the sampling rate, which the codec knows too."""
    try:
        rate = options.model_files.sibling(name).read_json("preprocessor_config.json").get("sampling_rate", codec_rate)
    except InputError as error:
        warn(f"--feature_extractor_name is passed over, and the codec's {codec_rate} Hz are used. {error}")
        return
    if rate != codec_rate:
        raise InputError(
            f"--feature_extractor_name: {name} is for {rate} Hz, but the model's codec is for {codec_rate} Hz. "
            "Leave the flag out."
        )


def apply_run_flags(run: Run, options: ParlerOptions) -> None:
    """Settle the flags that transformers' Trainer has and `Run` has not, all but `--warmup_ratio`."""
    if options.trains and holds_model_weights(options.output_dir) and not (run.resumed or options.overwrite_output_dir):
        raise InputError(
            f"{options.output_dir} holds a model, and no checkpoint to continue from. Choose another --output_dir, or "
            "add --overwrite_output_dir to replace it."
        )
    plugin = run.accelerator.state.dynamo_plugin
    if backend := options.torch_compile_backend:
        if backend.upper() not in DynamoBackend.list():
            raise InputError(f"--torch_compile_backend must be one of {', '.join(DynamoBackend.list()).lower()}.")
        plugin.backend = DynamoBackend(backend.upper())
    elif (options.torch_compile or options.torch_compile_mode) and plugin.backend == DynamoBackend.NO:
        plugin.backend = DynamoBackend.INDUCTOR
    plugin.mode = options.torch_compile_mode or plugin.mode


def apply_warmup_ratio(options: ParlerOptions, total_steps: int) -> None:
    if options.lr_warmup_steps:
        options.note_unused("beside --warmup_steps", "warmup_ratio")
    else:
        options.lr_warmup_steps = math.ceil(options.warmup_ratio * total_steps)
