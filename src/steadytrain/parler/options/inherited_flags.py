"""Flags of parler-tts's trainer that do nothing here. It inherits most from transformers 4, and never reads them."""

from steadytrain.core.options.fields import Ignored


def _flags_by_reason(reasons: dict[str, str]) -> dict[str, str]:
    return {flag: reason for reason, flags in reasons.items() for flag in flags.split()}


PARLER_IGNORED_FLAGS: dict[str, str | Ignored] = {
    "attn_implementation": Ignored("PyTorch picks the kernel", "eager"),
    "cross_attention_implementation_strategy": Ignored("PyTorch picks the kernel", None),
    "use_fast_tokenizer": Ignored("transformers has only fast tokenizers now", True),
    "no_use_fast_tokenizer": Ignored("transformers has only fast tokenizers now"),
    "trust_remote_code": Ignored("no downloaded code is ever run"),
    "bandwidth": Ignored("it is a setting of EnCodec, and DAC has none like it", 6),
    "eval_dataloader_num_workers": Ignored("held-out batches need no decoding", 0),
}
PARLER_IGNORED_FLAGS |= _flags_by_reason(
    {
        "--do_eval and --eval_steps decide when to evaluate": "eval_strategy evaluation_strategy eval_delay do_predict",
        "--predict_with_generate decides what is evaluated": (
            "prediction_loss_only include_inputs_for_metrics include_for_metrics eval_accumulation_steps "
            "eval_do_concat_batches batch_eval_metrics eval_use_gather_object use_legacy_prediction_loop jit_mode_eval "
            "past_index label_names"
        ),
        "generated speech always goes to the trackers": "add_audio_samples_to_wandb",
        "--max_length, --do_sample and --temperature steer generation": (
            "generation_max_length generation_num_beams generation_config"
        ),
        "metrics.jsonl gets every step, and trackers every --logging_steps": (
            "logging_strategy logging_first_step logging_nan_inf_filter log_level log_level_replica log_on_each_node "
            "disable_tqdm skip_memory_metrics include_tokens_per_second include_num_input_tokens_seen debug"
        ),
        "--wandb_run_name names the run": "run_name",
        "a whole checkpoint is written every --save_steps": (
            "save_strategy save_safetensors save_on_each_node save_only_model restore_callback_states_from_checkpoint"
        ),
        "--push_to_hub uploads the result once, at the end": "hub_strategy hub_always_push",
        "--token or `hf auth login` gives access": "use_auth_token",
        "--seed decides the order of the data, and a resumed run continues it": "data_seed ignore_data_skip",
        "an epoch shows every clip once, and --group_by_length decides their grouping": (
            "dataloader_drop_last sortish_sampler length_column_name remove_unused_columns dispatch_batches "
            "split_batches"
        ),
        "loader workers last for the whole run": "dataloader_prefetch_factor dataloader_persistent_workers",
        "--dtype decides the precision": (
            "fp16_opt_level fp16_backend half_precision_backend bf16_full_eval fp16_full_eval"
        ),
        "--optimizer and its own flags set up the optimizer": "optim_args optim_target_modules",
        "--lr_num_cycles and --lr_power shape the schedule": "lr_scheduler_kwargs",
        "checkpointing is always of the non-reentrant kind": "gradient_checkpointing_kwargs",
        "accelerate sets up the devices": (
            "ddp_backend ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers use_mps_device "
            "accelerator_config mp_parameters tpu_metrics_debug"
        ),
        "it is a setting of transformers' Trainer, which is not used here": (
            "torch_empty_cache_steps use_ipex use_liger_kernel ray_scope full_determinism"
        ),
    }
)

PARLER_REFUSED_FLAGS = _flags_by_reason(
    {
        "the config is always the one beside the weights": "config_name",
        "use --per_device_train_batch_size": "per_gpu_train_batch_size auto_find_batch_size",
        "use --per_device_eval_batch_size": "per_gpu_eval_batch_size",
        "use --use_cpu": "no_cuda",
        "use --torch_compile_backend": "torchdynamo",
        "use --hub_model_id and --hub_token": "push_to_hub_model_id push_to_hub_organization push_to_hub_token",
        "choose DeepSpeed with `accelerate launch --use_deepspeed`": "deepspeed",
        "launch with plain data parallelism or DeepSpeed ZeRO-2": (
            "fsdp fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap tpu_num_cores"
        ),
        "use --optimizer Adafactor": "adafactor",
        "the loss is plain cross-entropy": "label_smoothing_factor neftune_noise_alpha",
    }
)
