"""Split one batch unequally between two ranks, with an agent absent from one, and compare with the whole."""

from pathlib import Path

import torch
import torch.distributed as distributed

from opsarena.algos import ranks
from opsarena.policies.moments import Moments
from support.runs import stirred_arena


def gradients(policy, inputs, count):
    policy.zero_grad()
    (policy(inputs).distribution.entropy().sum() / count).backward()
    ranks.total_gradients(policy.parameters())
    return [parameter.grad for parameter in policy.parameters()]


def rank_main(rank):
    _, arena = stirred_arena("env=sensors model.share_parameters=false algo.envs=5")
    arena.restart()
    policy, inputs = arena.actor.policy, arena.actor.inputs(arena.env.observe(), arena.env.observe().active)
    whole = gradients(policy, inputs, inputs.rows)

    distributed.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    share = inputs.take(slice(2) if rank else slice(2, None))
    torch.testing.assert_close(gradients(policy, share, ranks.total(torch.tensor(share.rows))), whole)
    moments = Moments(policy.layout.features)
    moments.update(share.features, ranks.total)
    torch.testing.assert_close(moments.variance, inputs.features.var(dim=0, correction=0))
    distributed.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
