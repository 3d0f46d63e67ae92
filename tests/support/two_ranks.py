"""Split one batch unequally between two ranks, with an agent absent from one, and compare with the whole."""

import sys
from pathlib import Path

import torch
import torch.distributed as distributed

from opsarena.algos import ranks
from opsarena.policies.moments import Moments
from opsarena.rollouts.groups import branch_groups
from opsarena.rollouts.rollout import collect
from opsarena.training.assembly import new_algorithm, new_progress
from support.runs import stirred_arena

TEAM = "env=sensors env.task=easy model.share_parameters=false algo.envs=2 algo.epochs=1 algo.minibatches=1"
LANGUAGE = f"model=gpt2 model.name={sys.argv[1]} model.dtype=float32 model.pack_tokens=1 algo.kl_penalty=0.1"


def gradients(config, arena, batch):
    """Those that the algorithm's own update would hand to its optimiser."""
    policy = arena.actor.policy
    algorithm = new_algorithm(config, policy, arena.env, new_progress(config, arena.env))
    algorithm.arena, algorithm.manual_backward = arena, torch.Tensor.backward
    algorithm.apply_gradients = lambda: ranks.total_gradients(algorithm.trainable)
    policy.zero_grad()
    algorithm.learn(batch)
    return [parameter.grad for parameter in algorithm.trainable]


def prepared(words):
    config, arena = stirred_arena(f"{TEAM} {words}")
    arena.restart()
    algorithm = new_algorithm(config, arena.actor.policy, arena.env, new_progress(config, arena.env))
    batch = algorithm.estimate(branch_groups(arena, config.algo) if config.algo.name == "grpo" else collect(arena, 2))
    return config, arena, batch, gradients(config, arena, batch)


def rank_main(rank):
    cases = list(map(prepared, ["", LANGUAGE, f"algo=grpo {LANGUAGE} algo.group_size=2 algo.rollout_steps=2"]))
    distributed.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    for config, arena, batch, whole in cases:
        share = batch.take(slice(2) if rank else slice(2, None))
        assert len(share.inputs.agent.unique()) == (2 if rank else 4)
        torch.testing.assert_close(gradients(config, arena, share), whole, atol=1e-5, rtol=1e-4)
    moments = Moments(arena.env.layout.features)
    moments.update(share.inputs.features, ranks.total)
    torch.testing.assert_close(moments.variance, batch.inputs.features.var(dim=0, correction=0))
    distributed.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    import opsarena.policies.llm.policy  # noqa: F401  (once, before the fork)

    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
