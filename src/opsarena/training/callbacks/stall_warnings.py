"""Warnings about training that has stalled, each with its remedy."""

import logging
from collections import Counter
from typing import Any

from lightning import Callback, Trainer

log = logging.getLogger(__name__)

PERSISTENT = 20  # iterations in a row
LATE = 0.75  # from this fraction of training on, a policy is meant to settle
MOSTLY_TIED, COLLAPSED, MOSTLY_CUT_OFF = 0.9, 0.01, 0.5

TIED = (
    "Nearly all of GRPO's groups are tied, and so teach nothing. Unless the task is already solved, raise "
    "algo.entropy_bonus, algo.group_size or algo.horizon, or warm-start with algo=sft and init_from."
)
NO_ENTROPY = (
    "The policy's entropy has collapsed, so it no longer explores. Unless the task is already solved, raise "
    "algo.entropy_bonus or lower algo.learning_rate."
)
CUT_OFF = "Most replies are cut off before they end. Unless that is meant, raise model.max_new_tokens."


class StallWarnings(Callback):
    """Each warning is given once."""

    def __init__(self, continuous: bool) -> None:
        self.continuous = continuous  # such an entropy has no floor, so its size says little
        self._streaks: Counter[str] = Counter()

    def on_train_batch_end(self, trainer: Trainer, algorithm: Any, *_: Any) -> None:
        progress, metrics = algorithm.progress, algorithm.progress.metrics
        symptoms = {
            TIED: metrics.get("update/tied_groups", 0.0) > MOSTLY_TIED,
            NO_ENTROPY: metrics.get("update/entropy", 1.0) < COLLAPSED and not self.continuous,
            CUT_OFF: metrics.get("train/metrics/cut_off", 0.0) > MOSTLY_CUT_OFF,
        }
        for warning, present in symptoms.items():
            if self._streaks[warning] < PERSISTENT and progress.fraction < LATE:
                self._streaks[warning] = (self._streaks[warning] + 1) * present
                if self._streaks[warning] == PERSISTENT:
                    log.warning(warning)
