"""What to tell a user who sets a key that does not exist."""

from collections.abc import Iterable

from opsarena.errors import UsageError, unknown

# Ours, for each of Stable-Baselines3's and TRL's words.
TRANSLATIONS = {
    "total_steps": ("total_timesteps", "n_timesteps", "max_steps", "num_train_epochs"),
    "run_dir": ("output_dir",),
    "resume": ("resume_from_checkpoint",),
    "logger": ("report_to", "tensorboard_log"),
    "sampler": ("use_vllm", "vllm_mode"),
    "sampler.url": ("vllm_server_base_url",),
    "sampler.max_weight": ("vllm_importance_sampling_cap",),
    "env.data": ("dataset_name", "train_dataset"),
    "env.rewards": ("reward_funcs",),
    "algo.envs": ("n_envs", "per_device_train_batch_size", "generation_batch_size"),
    "algo.rollout_steps": ("n_steps",),
    "algo.epochs": ("n_epochs", "num_iterations"),
    "algo.minibatches": ("batch_size", "steps_per_generation"),
    "algo.learning_rate": ("lr",),
    "algo.learning_rate_schedule": ("lr_scheduler_type",),
    "algo.entropy_bonus": ("ent_coef", "entropy_coef"),
    "algo.value_weight": ("vf_coef",),
    "algo.clip": ("clip_range", "epsilon"),
    "algo.clip_high": ("epsilon_high",),
    "algo.kl_penalty": ("beta", "kl_coef"),
    "algo.group_size": ("num_generations",),
    "algo.scale": ("scale_rewards",),
    "algo.average": ("loss_type",),
    "algo.ratio": ("importance_sampling_level",),
    "algo.skip_cut_off": ("mask_truncated_completions",),
    "algo.normalise_rewards": ("norm_reward",),
    "model.name": ("model_name_or_path",),
    "model.hidden": ("net_arch", "policy_kwargs"),
    "model.activation": ("activation_fn",),
    "model.memory": ("lstm_hidden_size",),
    "model.normalise_observations": ("norm_obs",),
    "model.max_new_tokens": ("max_completion_length",),
    "model.pack_tokens": ("gradient_accumulation_steps",),
    "model.checkpointing": ("gradient_checkpointing",),
    "model.four_bit": ("load_in_4bit",),
    "model.lora.rank": ("lora_r", "r"),
    "model.lora.alpha": ("lora_alpha",),
    "model.lora.targets": ("target_modules", "lora_target_modules"),
    "eval.every": ("eval_freq", "eval_steps"),
    "eval.validation_episodes": ("n_eval_episodes",),
    "trainer.precision": ("bf16", "fp16"),
    "trainer.checkpoint_seconds": ("save_freq", "save_steps"),
    "trainer.keep_checkpoints": ("save_total_limit",),
}

# Why each of these options of Lightning's `Trainer` cannot apply. `TrainerSettings` has all the others.
INAPPLICABLE = {
    "Training is measured in the environment's steps. Set total_steps or max_minutes": (
        "max_epochs",
        "min_epochs",
        "max_steps",
        "min_steps",
        "limit_train_batches",
    ),
    "Validation and the test play episodes. Set eval.every, eval.validation_episodes or eval.episodes": (
        "val_check_interval",
        "check_val_every_n_epoch",
        "num_sanity_val_steps",
        "limit_val_batches",
        "limit_test_batches",
        "limit_predict_batches",
        "inference_mode",
    ),
    "An algorithm makes its own updates. Set algo.max_grad_norm or algo.minibatches": (
        "gradient_clip_val",
        "gradient_clip_algorithm",
        "accumulate_grad_batches",
    ),
    "There is no data loader": ("overfit_batches", "use_distributed_sampler", "reload_dataloaders_every_n_epochs"),
    "Ranks sum their own gradients. Choose trainer=ddp or trainer=ddp_cpu": ("sync_batchnorm",),
    "Use the logger group": ("logger", "enable_autolog_hparams", "model_registry"),
    "Use the callbacks group": ("callbacks",),
    "A run always keeps what it needs to go on. Set trainer.checkpoint_seconds": ("enable_checkpointing", "barebones"),
    "Set run_dir": ("default_root_dir",),
    "Use debug=smoke": ("fast_dev_run",),
}


def unknown_key(key: str, siblings: Iterable[str]) -> UsageError:
    """`siblings` are the names that its section does have."""
    section, _, word = key.rpartition(".")
    for reason, options in INAPPLICABLE.items():
        if section == "trainer" and word in options:
            return UsageError(f"{key} is an option of Lightning's that cannot apply here. {reason}.")
    for ours, words in TRANSLATIONS.items():
        if word in words:
            return UsageError(f"Unknown key '{key}'. Our word for {word} is {ours}.")
    return unknown("key", key, [f"{section}.{name}".lstrip(".") for name in siblings])
