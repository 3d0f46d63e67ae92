"""Supervised fine-tuning, by TRL's `SFTTrainer`. Here a step is one example shown."""

import os
import time
from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from opsarena.algos.demonstrations import Example
from opsarena.algos.progress import Progress
from opsarena.algos.schedule import Budget
from opsarena.algos.settings import SFTSettings
from opsarena.policies.base import Policy
from opsarena.policies.llm.policy import LanguagePolicy

UNSCORED = -100  # the label of a prompt's tokens


class _Batches(TrainerCallback):
    """Reports each optimiser step as an iteration."""

    def __init__(self, progress: Progress, examples: int, batch_size: int, report: Callable[[], None]) -> None:
        self.progress, self.report = progress, report
        self.sizes = [min(batch_size, examples - start) for start in range(0, examples, batch_size)]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:  # and not the closing summary
            self.progress.record(self.started, self.sizes[(state.global_step - 1) % len(self.sizes)], 0, [])
            names = ("loss", "grad_norm", "learning_rate", "mean_token_accuracy")
            self.progress.metrics |= {f"update/{name}": float(logs[name]) for name in names if name in logs}
            self.report()
            control.should_training_stop |= self.progress.share >= 1


def train_with_sft(
    settings: SFTSettings,
    policy: Policy,
    examples: Sequence[Example],
    progress: Progress,
    seed: int,
    report: Callable[[], None],
) -> None:
    """The adapters learn one after another. `report` is called before the first batch and after each."""
    assert isinstance(policy, LanguagePolicy)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    shown, limits = len(examples) * settings.epochs, progress.budget
    progress.budget = Budget(min(shown, limits.total_steps or shown), limits.max_minutes)
    report()
    for copy in range(policy.copies):
        own = [example for example in examples if example.agent % policy.copies == copy]
        if own and progress.share < 1:

            def between_batches(copy: int = copy) -> None:
                report()
                policy.tuning.tuned(copy)  # validation may have switched to another adapter

            policy.tuning.tuned(copy)
            _fit(settings, policy, own, seed, _Batches(progress, len(own), settings.batch_size, between_batches))


def _fit(
    settings: SFTSettings, policy: LanguagePolicy, examples: Sequence[Example], seed: int, batches: _Batches
) -> None:
    columns = {
        "input_ids": [[*prompt, *reply] for _, prompt, reply in examples],
        "labels": [[UNSCORED] * len(prompt) + list(reply) for _, prompt, reply in examples],
    }
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it remarks on each padding token that it fills in
    with TemporaryDirectory() as unused:
        config = SFTConfig(
            output_dir=unused,
            num_train_epochs=settings.epochs,
            per_device_train_batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            lr_scheduler_type=settings.learning_rate_schedule,
            max_grad_norm=settings.max_grad_norm,
            seed=seed % 2**32,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            use_cpu=policy.device.type == "cpu",
            bf16=False,  # the weights already have the precision that suits the device
            gradient_checkpointing=False,  # likewise `model.checkpointing`
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        config._n_gpu = min(1, config.n_gpu)  # or it would spread each batch over every GPU that it sees
        trainer = SFTTrainer(
            policy.tuning.model,
            config,
            train_dataset=Dataset.from_dict(columns),
            processing_class=policy.tokenizer,
            callbacks=[batches],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    transformers.logging.set_verbosity(verbosity)
