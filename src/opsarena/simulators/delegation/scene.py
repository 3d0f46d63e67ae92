"""A job, for its picture."""

from opsarena.envs.compiled import Record
from opsarena.simulators.delegation.bank import Bank
from opsarena.types import Scene

FLAGS = ("needed", "vacant", "queued", "delivered", "failed", "disputed", "spawned")


def scene_of(job: Record, bank: Bank) -> Scene:
    return {
        "task": bank.texts[job["ticket"]],
        "seconds": float(job["seconds"]),
        "quality": float(job["quality"]),
        "specialists": [
            {
                "name": name,
                "similarity": float(specialist["similarity"]),
                "depth": int(specialist["depth"]),
                "lead": bank.specialists[specialist["parent"]] if specialist["depth"] == 2 else None,
                **{flag: bool(specialist[flag]) for flag in FLAGS},
            }
            for name, specialist in zip(bank.specialists, job["specialists"], strict=False)
        ],
    }
