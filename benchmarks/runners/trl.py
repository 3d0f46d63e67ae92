"""TRL's GRPOTrainer on the prompts, adapter, group size and KL penalty of the config that we are given.

It runs in float32 on a CPU, without activation checkpointing, and writes no more tokens than our longest reply.
"""

import json
import time
from pathlib import Path

import numpy as np

from benchmarks.runners.ours import config_for, scratch

LONGEST_REPLY = 3  # a name, a verb and the end


def samples_per_second(words, device, seed, warm_up):
    """On cloud's text view."""
    from opsarena.envs.seeds import training_seeds
    from opsarena.training.assembly import training_env

    config = config_for(words + " algo.envs=1" * warm_up, device, seed)
    algo, env = config.algo, training_env(config)
    env.reset(training_seeds(np.random.default_rng(seed), env.size))
    view = env.text_view()
    replies = {reply.strip(): choice for choice, reply in enumerate(view.replies(0)[0])}
    prompts = [
        [{"role": "system", "content": view.instruction(0)}, {"role": "user", "content": view.describe(features, 0)}]
        for features in env.observe().features[:, 0]
    ]

    def reward(completions, row, **_):
        """As ours: the reply, and then the no-op, in a fork."""
        fork = env.fork(np.array(row))
        actions = np.array([replies.get(chat[0]["content"].strip(), 0) for chat in completions])[:, None, None]
        return sum(fork.step(actions * (step == 0)).rewards[:, 0] for step in range(algo.horizon)).tolist()

    return _timed(config, {"prompt": prompts, "row": list(range(env.size))}, reward, LONGEST_REPLY, device)


def replies_per_second(words, device, seed, warm_up):
    """On a file of prompts."""
    from opsarena.imports import user_object

    config = config_for(words + " algo.envs=1 model.max_new_tokens=4" * warm_up, device, seed)
    prompts = [json.loads(line)["prompt"] for line in Path(config.env.data).read_text().splitlines()]
    return _timed(config, {"prompt": prompts}, user_object(*config.env.rewards), config.model.max_new_tokens, device)


def _timed(config, columns, reward, longest_reply, device):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    algo, lora = config.algo, config.model.lora

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            self.seconds = time.perf_counter() - self.start

    steps, clock, half = 10 if device == "cuda" else 1, Clock(), device == "cuda"
    with scratch():
        options = GRPOConfig(
            output_dir="out",
            model_init_kwargs={"dtype": torch.bfloat16 if half else torch.float32},
            per_device_train_batch_size=algo.envs * algo.group_size,
            num_generations=algo.group_size,
            max_completion_length=longest_reply,
            beta=algo.kl_penalty,
            learning_rate=algo.learning_rate,
            max_steps=steps,
            use_cpu=device == "cpu",
            bf16=half,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=config.seed,
        )
        GRPOTrainer(
            config.model.name,
            reward,
            options,
            train_dataset=Dataset.from_dict(columns),
            peft_config=LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"),
            callbacks=[clock],
        ).train()
    return steps * algo.envs * algo.group_size / clock.seconds
