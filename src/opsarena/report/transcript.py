"""Sample prompts and replies of a language model."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from opsarena.envs.batch import BatchEnv
from opsarena.policies.actor import Actor

if TYPE_CHECKING:
    from opsarena.policies.llm.policy import LanguagePolicy

MOST_STEPS = 15


@torch.no_grad()
def transcript(env: BatchEnv, policy: "LanguagePolicy", seed: int, mode: str) -> str:
    """The first steps of one episode, as plain text. `env` has one row."""
    actor = Actor(policy, 1, torch.Generator().manual_seed(seed), greedy=mode == "greedy")
    env.reset(np.array([seed]))
    lines = []
    for number in range(1, MOST_STEPS + 1):
        observation = env.observe()
        if not observation.active.any():
            break
        inputs, actions, _ = actor.think(observation)
        step = env.step(actor.played(actions, observation.active))
        for agent, (prompt, reply) in zip(inputs.agent.tolist(), policy.transcript(inputs, actions[:, 0]), strict=True):
            kind = "illegal reply" if step.illegal[0, agent] else "reply"
            heading = f"===== episode {seed}, step {number}, {env.layout.agents[agent]}"
            lines += [heading, prompt, f"----- {kind}, for a reward of {step.rewards[0, agent]:.3f}", reply, ""]
    return "\n".join(lines)
