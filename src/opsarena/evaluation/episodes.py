"""Play named episodes, so that any two players can be compared episode by episode."""

import numpy as np

from opsarena.envs.batch import BatchEnv, Player
from opsarena.envs.tally import Episodes, Tally, join
from opsarena.errors import UsageError
from opsarena.types import Ints

LONGEST_EPISODE = 100_000


def play(env: BatchEnv, player: Player, seeds: Ints) -> Episodes:
    """One whole episode for each of `seeds`, `env.size` at a time. Leaves every row of `env` finished."""
    rng = np.random.default_rng(seeds[:1])
    batches = []
    for start in range(0, len(seeds), env.size):
        batch = seeds[start : start + env.size]
        rows = np.arange(len(batch))
        env.reset(batch, rows)
        rule, tally = player(env, rng), Tally(env)
        for _ in range(LONGEST_EPISODE + 1):
            observation = env.observe()
            if not observation.active.any():
                break
            tally.add(observation.active, env.step(rule(observation)))
        else:
            raise UsageError(
                f"An episode was still going after {LONGEST_EPISODE:,} steps. "
                "Give the environment a limit with env.max_episode_steps=N."
            )
        batches.append({"seed": batch.astype(np.float64), **tally.finish(rows)})
    return join(batches)
