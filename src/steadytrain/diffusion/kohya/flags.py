"""The flags of kohya's sd-scripts, and what does their job here. docs/kohya.md shows the commonest."""

from typing import NamedTuple


class KohyaFlag(NamedTuple):
    """Names are joined by spaces. Of `ours`, the first that a trainer has is meant."""

    theirs: str
    ours: str = ""
    note: str = ""


KOHYA_FLAGS = {
    "Data": (
        KohyaFlag(
            "train_data_dir image_dir", "train_data_dir instance_data_dir", "Add --folder_repeats for 10_name folders."
        ),
        KohyaFlag(
            "reg_data_dir is_reg",
            "class_data_dir",
            "Only the DreamBooth trainers take regularisation images, with --with_prior_preservation and "
            "--class_prompt.",
        ),
        KohyaFlag("dataset_repeats num_repeats", "repeats folder_repeats"),
        KohyaFlag("class_tokens", "instance_prompt caption_prefix"),
        KohyaFlag("dataset_config in_json metadata_file", "", "Give a folder, with .txt captions or a metadata table."),
        KohyaFlag("caption_extension caption_extention", "", "Not needed: .txt and .caption files are both read."),
        KohyaFlag("caption_dropout_rate", "caption_dropout"),
        KohyaFlag("max_token_length", "max_token_length max_sequence_length"),
        KohyaFlag("t5xxl_max_token_length", "max_sequence_length"),
        KohyaFlag("alpha_mask", "masked_loss"),
        KohyaFlag("conditioning_data_dir", "", "For masks, put NAME-masklabel.png beside each image."),
        KohyaFlag("resolution", "resolution", "It takes one number; --aspect_buckets gives other shapes."),
        KohyaFlag("enable_bucket", "aspect_buckets"),
        KohyaFlag(
            "min_bucket_reso max_bucket_reso bucket_reso_steps bucket_no_upscale",
            "",
            "Buckets follow from --resolution, and small images are enlarged.",
        ),
        KohyaFlag("random_crop", "", "Not needed: crops are random unless --center_crop is given."),
        KohyaFlag("flip_aug", "random_flip"),
        KohyaFlag("resize_interpolation", "image_interpolation_mode"),
        KohyaFlag("debug_dataset", "dry_run"),
        KohyaFlag("max_data_loader_n_workers", "dataloader_num_workers"),
        KohyaFlag("cache_latents_to_disk", "cache_latents", "The cache is always on disk."),
        KohyaFlag(
            "cache_text_encoder_outputs cache_text_encoder_outputs_to_disk cache_info skip_cache_check "
            "persistent_data_loader_workers vae_batch_size text_encoder_batch_size",
            "",
            "Not needed: caching and reading ahead are automatic.",
        ),
    ),
    "Model and adapter": (
        KohyaFlag("v2 model_type", "", "Not needed: the model's files tell."),
        KohyaFlag("v_parameterization", "prediction_type", "Give it the value v_prediction."),
        KohyaFlag("vae", "pretrained_vae_model_name_or_path"),
        KohyaFlag("clip_l clip_g t5xxl ae", "", "Give the whole pipeline as --pretrained_model_name_or_path."),
        KohyaFlag("clip_skip", "clip_skip", "Only SD 1 and 2 have the choice."),
        KohyaFlag("network_module", "", "Not needed: adapters are LoRA, or DoRA with --use_dora."),
        KohyaFlag("network_dim", "rank"),
        KohyaFlag("network_alpha", "lora_alpha", "Set it: kohya's default is 1, and here it is not."),
        KohyaFlag("network_dropout", "lora_dropout", "It drops the adapter's inputs, not its inner values."),
        KohyaFlag("network_args", "lora_layers", "For conv_dim, give it the value all; convolutions get --rank too."),
        KohyaFlag("network_weights", "init_lora"),
        KohyaFlag("base_weights", "base_lora", "It takes one file, and samples are drawn without it."),
        KohyaFlag("dim_from_weights", "", "Not needed: --init_lora takes the rank from its file."),
        KohyaFlag("network_train_unet_only", "", "Not needed: text encoders train only with --train_text_encoder."),
    ),
    "Optimizer and loss": (
        KohyaFlag("unet_lr", "learning_rate"),
        KohyaFlag("text_encoder_lr", "text_encoder_lr", "It needs --train_text_encoder, in a LoRA trainer."),
        KohyaFlag("optimizer_type", "optimizer", "It takes AdamW, Adafactor or Prodigy. AdamW8bit is --use_8bit_adam."),
        KohyaFlag("optimizer_args", "", "Each has a flag, such as --adam_weight_decay or --prodigy_decouple."),
        KohyaFlag("lr_scheduler_type", "lr_scheduler"),
        KohyaFlag("lr_scheduler_num_cycles", "lr_num_cycles"),
        KohyaFlag("lr_scheduler_power", "lr_power"),
        KohyaFlag("max_train_epochs", "num_train_epochs"),
        KohyaFlag("min_snr_gamma", "snr_gamma"),
        KohyaFlag("ip_noise_gamma", "input_perturbation"),
        KohyaFlag("zero_terminal_snr", "zero_terminal_snr", "It is for SD and SDXL, with v_prediction."),
        KohyaFlag("discrete_flow_shift", "timestep_shift"),
        KohyaFlag("timestep_sampling", "weighting_scheme", "For sigmoid and shift, give it the value logit_normal."),
        KohyaFlag("sigmoid_scale", "logit_std"),
    ),
    "Speed and memory": (
        KohyaFlag("xformers sdpa mem_eff_attn", "", "Not needed: torch's efficient attention is always used."),
        KohyaFlag("no_half_vae", "", "Not needed: a VAE that overflows is run in float32."),
        KohyaFlag("full_fp16 full_bf16", "mixed_precision", "Trained weights stay in float32."),
        KohyaFlag("fp8_base fp8_base_unet", "quantize_base"),
        KohyaFlag("torch_compile", "compile"),
    ),
    "Output": (
        KohyaFlag("config_file", "config", "Its keys are the flags here, in any sections."),
        KohyaFlag("output_config log_config", "", "Not needed: every run writes options.json."),
        KohyaFlag("output_name", "output_dir", "The file of --export_kohya is named after that folder."),
        KohyaFlag("save_precision", "export_precision"),
        KohyaFlag("save_model_as use_safetensors", "", "Not needed: weights are saved as safetensors."),
        KohyaFlag(
            "save_every_n_steps save_every_n_epochs save_n_epoch_ratio", "checkpointing_steps", "It counts steps."
        ),
        KohyaFlag(
            "save_last_n_epochs save_last_n_steps save_last_n_epochs_state save_last_n_steps_state",
            "checkpoints_total_limit",
            "It counts checkpoints.",
        ),
        KohyaFlag("save_state save_state_on_train_end", "", "Not needed: every checkpoint can be resumed."),
        KohyaFlag("resume", "resume_from_checkpoint", "It cannot read kohya's state; see --init_lora."),
        KohyaFlag("skip_until_initial_step initial_epoch initial_step", "", "Not needed: a run resumes at its step."),
        KohyaFlag("sample_prompts", "validation_prompts", "It takes prompts, or a .txt file with one a line."),
        KohyaFlag("sample_every_n_steps", "validation_steps"),
        KohyaFlag("sample_every_n_epochs", "validation_epochs"),
        KohyaFlag("sample_at_first", "validation_at_start"),
        KohyaFlag("validation_split", "eval_fraction"),
        KohyaFlag("validate_every_n_steps validate_every_n_epochs", "eval_steps", "It counts steps."),
        KohyaFlag("log_with", "report_to"),
        KohyaFlag("log_tracker_name", "tracker_project_name"),
        KohyaFlag("wandb_run_name", "tracker_run_name"),
        KohyaFlag("wandb_api_key", "", "Set WANDB_API_KEY instead."),
        KohyaFlag("huggingface_repo_id", "hub_model_id", "Add --push_to_hub."),
        KohyaFlag("huggingface_token", "hub_token"),
    ),
    "Without a counterpart": (
        KohyaFlag(
            "caption_suffix caption_separator keep_tokens_separator secondary_separator enable_wildcard "
            "weighted_captions caption_tag_dropout_rate caption_dropout_every_n_epochs token_warmup_min "
            "token_warmup_step color_aug face_crop_aug_range dataset_class",
            "",
            "This handling of data is not offered.",
        ),
        KohyaFlag(
            "multires_noise_iterations multires_noise_discount adaptive_noise_scale noise_offset_random_strength "
            "ip_noise_gamma_random_strength loss_type huber_schedule huber_c huber_scale debiased_estimation_loss "
            "scale_v_pred_loss_like_noise_pred v_pred_like_loss model_prediction_type apply_t5_attn_mask",
            "",
            "This is not offered, but `steadytrain copy` gives a script whose loss you can edit.",
        ),
        KohyaFlag(
            "use_lion_optimizer fused_backward_pass lr_scheduler_args lr_decay_steps lr_scheduler_timescale "
            "lr_scheduler_min_lr_ratio scale_weight_norms network_train_text_encoder_only "
            "base_weights_multiplier blocks_to_swap cpu_offload_checkpointing lowram highvram",
            "",
            "This way of training is not offered.",
        ),
        KohyaFlag(
            "sample_sampler validation_seed max_validation_steps training_comment no_metadata log_prefix",
            "",
            "This choice of output is not offered.",
        ),
    ),
}
KOHYA_ANSWERS = {
    name: (row.ours, row.note) for rows in KOHYA_FLAGS.values() for row in rows for name in row.theirs.split()
}
