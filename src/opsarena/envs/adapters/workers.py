"""Where the environments run: in this process, or shared out among subprocesses."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from opsarena.envs.adapters.base import EnvAdapter, Frames
from opsarena.envs.adapters.gym import GymAdapter, make_gym
from opsarena.envs.adapters.settings import AdapterSettings, RemoteSettings
from opsarena.imports import require_extra
from opsarena.types import Floats

FAILED_ROW = "opsarena_row"  # the attribute by which an exception says which environment it came from


class Order(NamedTuple):
    """For one environment: reset it with `seed`, then play `actions` in turn."""

    seed: int
    actions: Floats


def open_adapter(settings: AdapterSettings) -> EnvAdapter:
    if settings.name == "gym":
        return GymAdapter(make_gym(settings), settings)
    if isinstance(settings, RemoteSettings):
        require_extra("openenv", "openenv")
        from opsarena.envs.adapters.remote import RemoteEnv

        return GymAdapter(RemoteEnv(settings), settings)
    from opsarena.envs.adapters.zoo import open_zoo_adapter  # PettingZoo is imported only where it is used

    return open_zoo_adapter(settings)


class Adapters:
    """Environments in this process. Each is made when its row is first used."""

    def __init__(self, settings: AdapterSettings) -> None:
        self.settings = settings
        self.adapters: dict[int, EnvAdapter] = {}

    def replay(self, rows: list[int], orders: Sequence[Order]) -> Frames:
        for row in rows:
            if row not in self.adapters:
                self.adapters[row] = open_adapter(self.settings)
        return self._each(_replayed, rows, orders)

    def step(self, rows: list[int], actions: Sequence[Floats]) -> Frames:
        adapter = self.adapters[rows[0]]
        return self._each(type(adapter).step, rows, adapter.moves(np.asarray(actions)))

    def _each(self, play: Callable[[Any, Any], Any], rows: list[int], arguments: Sequence[Any]) -> Frames:
        outcomes = []
        try:
            for row, argument in zip(rows, arguments, strict=True):
                outcomes.append(play(self.adapters[row], argument))
        except Exception as error:
            setattr(error, FAILED_ROW, row)
            raise
        return self.adapters[rows[0]].frames(outcomes)

    def close(self) -> None:
        while self.adapters:
            self.adapters.popitem()[1].close()


def _replayed(adapter: EnvAdapter, order: Order) -> Any:
    outcome = adapter.reset(order.seed)
    for move in adapter.moves(order.actions) if len(order.actions) else ():
        if adapter.running:  # a replay that has gone astray may end early
            outcome = adapter.step(move)
    return outcome


class Workers:
    """Environments in subprocesses; row `r` lives in worker `r % workers`."""

    def __init__(self, settings: AdapterSettings) -> None:
        context = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, context, _start, (settings,)) for _ in range(settings.workers)]

    def replay(self, rows: list[int], orders: Sequence[Order]) -> Frames:
        return self._shared_out("replay", rows, orders)

    def step(self, rows: list[int], actions: Sequence[Floats]) -> Frames:
        return self._shared_out("step", rows, actions)

    def _shared_out(self, method: str, rows: list[int], arguments: Sequence[Any]) -> Frames:
        workers, jobs = np.array(rows) % len(self.pools), []
        for worker in np.unique(workers):
            share = np.flatnonzero(workers == worker).tolist()
            work = [rows[index] for index in share], [arguments[index] for index in share]
            jobs.append(self.pools[worker].submit(_call, method, *work))
        order = workers.argsort(kind="stable").argsort()
        return Frames(*(np.concatenate(column)[order] for column in zip(*(job.result() for job in jobs), strict=True)))

    def close(self) -> None:
        while self.pools:
            with self.pools.pop() as pool:
                pool.submit(_call, "close")


_adapters: Adapters  # of this worker


def _start(settings: AdapterSettings) -> None:
    global _adapters
    _adapters = Adapters(settings)
    for stop in (signal.SIGINT, signal.SIGTERM):  # the trainer needs us until it has saved
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_adapters, method)(*arguments)
