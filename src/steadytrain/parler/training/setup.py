"""What comes before the first step: check the flags against the model, prepare the data, add the adapter."""

from dataclasses import replace
from pathlib import Path

import torch

from steadytrain.core.console import say, warn
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters, split_commas
from steadytrain.core.models.quantize import quantize_blocks
from steadytrain.core.randomness import preserved_randomness
from steadytrain.parler.data.dataset import SpeechSamples
from steadytrain.parler.data.held_out import hold_out_clips
from steadytrain.parler.data.splits import SpeechSplit
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.modeling.loading import holds_only_an_adapter
from steadytrain.parler.modeling.merging import PARLER_ROLE
from steadytrain.parler.modeling.model import ParlerTTS
from steadytrain.parler.modeling.tensors import holds_model_weights
from steadytrain.parler.modeling.tokenizer import DESCRIPTION_TOKENIZER_FOLDER, CopiedTokenizer, holds_tokenizer
from steadytrain.parler.options.trainer import ParlerOptions
from steadytrain.parler.training.inputs import SpeechInputs
from steadytrain.parler.training.weights import PARLER_LORA_LAYERS


@preserved_randomness()  # the codec loads only if there are clips to encode, which must not change a script's draws
def open_speech_data(run: Run, options: ParlerOptions) -> tuple[ParlerAssets, dict[str, SpeechSamples]]:
    """Return the model's config, tokenizers and codec, and the encoded clips under 'train' and 'eval'.

    All the data is opened before any of it is encoded, so that a wrong name or column costs no waiting.
    """
    refuse_to_replace_model(run, options)
    run.runtime.weight_files["model"] = options.model_files.weight_files
    wanted = {
        "train": options.do_train
        or options.eval_fraction
        or (options.preprocessing_only and options.train_dataset_name),
        "eval": options.do_eval and not options.eval_fraction,
    }
    splits = {name: SpeechSplit(name, options, run) for name in wanted if wanted[name]}
    with run.ranks.together():
        assets = read_assets(options, run.resumed.path if run.resumed else None)
    clips = {name: split.prepare(assets) for name, split in splits.items()}
    if options.eval_fraction:
        clips = hold_out_clips(clips["train"], options.eval_fraction, options.max_eval_samples)
    samples = {name: SpeechSamples(part, assets, options) for name, part in clips.items()}
    if options.do_train:
        assets.voice = {"description": samples["train"].usual_description}
    if options.preprocessing_only:
        for name, part in samples.items():
            say(f"Prepared the {name} data in {part.clips.paths[0]}: {part.description}.")
    return assets, samples


def refuse_to_replace_model(run: Run, options: ParlerOptions) -> None:
    if options.trains and holds_model_weights(options.output_dir) and not (run.resumed or options.overwrite_output_dir):
        raise InputError(
            f"{options.output_dir} holds a model, and no checkpoint to continue from. Choose another --output_dir, or "
            "add --overwrite_output_dir to replace it."
        )


def read_base_tensors(options: ParlerOptions) -> dict[str, torch.Tensor]:
    """Map the tensors of --model_name_or_path from disk."""
    return options.model_files.tensors()


def create_speech_inputs(
    run: Run, options: ParlerOptions, model: ParlerTTS, splits: dict[str, SpeechSamples]
) -> SpeechInputs:
    """A frozen text encoder leaves the model here, so the run is told of it, to search it for a NaN's cause."""
    inputs_of = SpeechInputs(model, splits.values(), options.freeze_text_encoder, run.device)
    if inputs_of.descriptions:
        run.runtime.loaded["text_encoder"] = inputs_of.descriptions.encoder
    return inputs_of


def create_parler_adapters(run: Run, options: ParlerOptions) -> Adapters | None:
    """Check the adapter that the run continues from. Without --use_lora there is none."""
    if not options.use_lora:
        return None
    adapters = Adapters(options, run.seed, run.resumed)
    adapters.require_roles([PARLER_ROLE])
    return adapters


def attach_parler_adapter(model: ParlerTTS, adapters: Adapters, runtime: Runtime) -> None:
    """Freeze the model, shrink the decoder's layers to the run's precision or below, and adapt them."""
    for module in model.decoder.stack.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.to(runtime.dtype)
    if adapters.options.quantize_base:
        quantize_blocks(model, adapters.options.quantize_base, runtime.device)
    adapters.attach(PARLER_ROLE, model, PARLER_LORA_LAYERS, split_commas(adapters.options.lora_layers))


def read_assets(options: ParlerOptions, checkpoint: Path | None = None) -> ParlerAssets:
    """Read the config, the tokenizers and the codec, and check the flags that depend on them."""
    if holds_only_an_adapter(options.model_name_or_path):
        raise InputError(
            f"--model_name_or_path: {options.model_name_or_path} holds only an adapter. Name its base, and this folder "
            "with --use_lora --init_lora."
        )
    assets = ParlerAssets.read(options.model_files, options.description_tokenizer_name, options.prompt_tokenizer_name)
    as_it_began = options.data_rules == 1 and not options.description_tokenizer_name
    saved = checkpoint and checkpoint / DESCRIPTION_TOKENIZER_FOLDER
    if saved and holds_tokenizer(saved) and (as_it_began or not assets.tokenizers.description):
        assets.tokenizers.description = CopiedTokenizer(saved)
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
