"""Sample prompts and replies of a language model."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from opsarena.envs.batch import BatchEnv
from opsarena.policies.actor import Actor

if TYPE_CHECKING:
    from opsarena.policies.llm.policy import LanguagePolicy

MOST_STEPS = 15


def transcript(env: BatchEnv, policy: "LanguagePolicy", seed: int, mode: str) -> str:
    """The first steps of one episode, as plain text. `env` has one row."""
    actor = Actor(policy, 1, torch.Generator().manual_seed(seed), greedy=mode == "greedy")
    env.reset(np.array([seed]))
    lines = []
    for number in range(1, MOST_STEPS + 1):
        observation = env.observe()
        actions = actor(observation)
        rewards = env.step(actions).rewards
        for agent in np.flatnonzero(observation.active[0]).tolist():
            prompt, reply = policy.transcript(observation.features[0, agent], agent, int(actions[0, agent, 0]))
            heading = f"===== episode {seed}, step {number}, {env.layout.agents[agent]}"
            lines += [heading, prompt, f"----- reply, for a reward of {rewards[0, agent]:.3f}", reply, ""]
    return "\n".join(lines)
