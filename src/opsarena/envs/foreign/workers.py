"""Where the games run: in this process, or shared out among subprocesses."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from opsarena.envs.foreign.game import Frame, Game
from opsarena.envs.foreign.gym import GymGame, make_gym
from opsarena.envs.settings import ForeignSettings, RemoteSettings
from opsarena.imports import require_extra
from opsarena.types import Floats

FAILED_ROW = "opsarena_row"  # the attribute by which an exception says which game it came from


class Order(NamedTuple):
    """For one game: reset it if there is a `seed`, then play `actions` in turn."""

    row: int
    seed: int | None
    actions: list[Floats]


def open_game(settings: ForeignSettings) -> Game:
    if settings.name == "gym":
        return GymGame(make_gym(settings), settings)
    if isinstance(settings, RemoteSettings):
        require_extra("openenv", "openenv")
        from opsarena.envs.foreign.remote import RemoteEnv

        return GymGame(RemoteEnv(settings), settings)
    from opsarena.envs.foreign.zoo import open_zoo_game  # PettingZoo is imported only where it is used

    return open_zoo_game(settings)


class Games:
    """Games in this process. Each is made when its row is first used."""

    def __init__(self, settings: ForeignSettings) -> None:
        self.settings = settings
        self.games: dict[int, Game] = {}

    def run(self, orders: list[Order]) -> list[Frame]:
        frames = []
        for order in orders:
            try:
                frames.append(self._run(order))
            except Exception as error:
                setattr(error, FAILED_ROW, order.row)
                raise
        return frames

    def _run(self, order: Order) -> Frame:
        if order.row not in self.games:
            self.games[order.row] = open_game(self.settings)
        game = self.games[order.row]
        frame = None if order.seed is None else game.reset(order.seed)
        for actions in order.actions:
            if frame is None or any(frame.active):  # a replay that has gone astray may end early
                frame = game.step(actions)
        assert frame is not None
        return frame

    def close(self) -> None:
        while self.games:
            self.games.popitem()[1].close()


class Workers:
    """Games in subprocesses; row `r` lives in worker `r % workers`."""

    def __init__(self, settings: ForeignSettings) -> None:
        context = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, context, _start, (settings,)) for _ in range(settings.workers)]

    def run(self, orders: list[Order]) -> list[Frame]:
        count = len(self.pools)
        shares = [[order for order in orders if order.row % count == worker] for worker in range(count)]
        jobs = [pool.submit(_call, "run", share) for pool, share in zip(self.pools, shares, strict=True)]
        frames = [iter(job.result()) for job in jobs]
        return [next(frames[order.row % count]) for order in orders]

    def close(self) -> None:
        while self.pools:
            with self.pools.pop() as pool:
                pool.submit(_call, "close")


_games: Games  # of this worker


def _start(settings: ForeignSettings) -> None:
    global _games
    _games = Games(settings)
    for stop in (signal.SIGINT, signal.SIGTERM):  # the trainer needs us until it has saved
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_games, method)(*arguments)
