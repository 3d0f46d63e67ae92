"""Supervised fine-tuning: the cross-entropy of a teacher's replies. Here a step is one example shown."""

import numpy as np
import torch

from opsarena.algos.demonstrations import examples_for
from opsarena.algos.learner import Learner, Setup
from opsarena.algos.schedule import Budget
from opsarena.algos.settings import SFTSettings
from opsarena.envs.episode_stats import Episodes
from opsarena.policies.base import Terms
from opsarena.policies.llm.samples import Samples

UNTEMPERED = Terms(tempered=False)


class SFT(Learner[SFTSettings]):
    adam_epsilon = 1e-8

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.examples = examples_for(setup)
        shown, limits = self.examples.rows * self.settings.epochs, self.progress.budget
        self.progress.budget = Budget(min(shown, limits.total_steps or shown), limits.max_minutes)

    def iterate(self) -> tuple[int, int, list[Episodes]]:
        """The order follows from the seed and the count of steps, so there is no state to save."""
        epoch, start = divmod(self.progress.env_steps, self.examples.rows)
        order, world = (
            np.random.default_rng([self.seed, epoch]).permutation(self.examples.rows),
            self.trainer.world_size,
        )
        rows = order[start : start + self.settings.batch_size * world][self.global_rank :: world]
        self.learn(self.examples.take(torch.from_numpy(rows)))
        return len(rows), 0, []

    def learn(self, batch: Samples) -> None:
        tokens = self.global_count(float(batch.lengths(self.device).sum()))
        for microbatch in map(batch.take, self.microbatch_rows(batch, UNTEMPERED)):
            scores = self.policy.score(microbatch, UNTEMPERED)
            loss, count = -scores.log_probs.sum(), float(microbatch.lengths(self.device).sum())
            assert scores.likeliest is not None
            self.means.add(count, loss=loss.detach(), mean_token_accuracy=scores.likeliest.detach().sum())
            self.accumulate(loss / tokens)
        self.apply_gradients()
