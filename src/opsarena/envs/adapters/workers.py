"""Environments that are shared out among subprocesses. No wait for one is without a deadline."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any

import numpy as np

from opsarena.envs import intake
from opsarena.envs.adapters.base import Frames
from opsarena.envs.adapters.local import Adapters, Order
from opsarena.envs.adapters.settings import AdapterSettings
from opsarena.errors import UsageError
from opsarena.types import Floats

START_UP = 120.0  # seconds at least, for a subprocess to import its modules


class Workers:
    """Row `r` lives in worker `r % workers`, which starts when it is first needed."""

    def __init__(self, settings: AdapterSettings) -> None:
        self.settings = settings
        self.pools: dict[int, ProcessPoolExecutor] = {}
        self._rows: set[int] = set()  # that have been used

    def replay(self, rows: list[int], orders: Sequence[Order]) -> Frames:
        self._start({row % self.settings.workers for row in rows})
        self._rows.update(rows)
        return self._shared_out("replay", rows, orders, calls=2 + max(len(order.actions) for order in orders))

    def step(self, rows: list[int], actions: Sequence[Floats]) -> Frames:
        return self._shared_out("step", rows, actions, calls=1)

    def global_state(self) -> Any:
        self._start({0})
        return self._in_all("global_state")

    def renew(self) -> None:
        self._in_all("close")

    def close(self) -> None:
        try:
            self.renew()
        finally:
            self._kill()

    def _start(self, workers: set[int]) -> None:
        jobs = []
        for worker in workers - self.pools.keys():
            context = multiprocessing.get_context("spawn")
            self.pools[worker] = ProcessPoolExecutor(1, context, _begin, (self.settings,))
            jobs.append(self.pools[worker].submit(os.getpid))
        for job in jobs:
            self._result(job, max(START_UP, self.settings.timeout))

    def _shared_out(self, method: str, rows: list[int], arguments: Sequence[Any], calls: int) -> Frames:
        """Each row takes up to `calls` of its environment."""
        workers, jobs, answers = np.array(rows) % self.settings.workers, [], []
        for worker in np.unique(workers).tolist():
            share = np.flatnonzero(workers == worker).tolist()
            work = [rows[index] for index in share], [arguments[index] for index in share]
            jobs.append((self._submit(worker, method, *work), share))
        for job, share in jobs:
            try:
                answers.append(self._result(job, self.settings.timeout * calls * len(share)))
            except Exception as error:
                if (place := getattr(error, intake.FAILED_ROW, None)) is not None:
                    intake.in_row(share[place], error)
                raise
        order = workers.argsort(kind="stable").argsort()
        return Frames(*(np.concatenate(column)[order] for column in zip(*answers, strict=True)))

    def _in_all(self, method: str) -> list[Any]:
        jobs = [self._submit(worker, method) for worker in self.pools]
        return [self._result(job, self.settings.timeout * max(1, len(self._rows))) for job in jobs]

    def _submit(self, worker: int, *call: Any) -> Future[Any]:
        try:
            return self.pools[worker].submit(_call, *call)
        except BrokenExecutor as error:
            raise self._death() from error

    def _result(self, job: Future[Any], seconds: float) -> Any:
        try:
            failure = job.exception(min(seconds, threading.TIMEOUT_MAX))
        except TimeoutError as error:
            self._kill()
            raise UsageError(
                f"A worker process of {self.settings.id} gave no answer in {seconds:g} seconds. "
                "If the environment is that slow, raise env.timeout."
            ) from error
        if isinstance(failure, BrokenExecutor):
            raise self._death() from failure
        return job.result()

    def _death(self) -> UsageError:
        self._kill()
        return UsageError(
            f"A worker process of {self.settings.id} died, as by a crash or for lack of memory. "
            "To see why, try env.workers=0."
        )

    def _kill(self) -> None:
        while self.pools:
            _, pool = self.pools.popitem()
            for process in list(pool._processes.values()):  # `kill_workers` comes with Python 3.14
                process.kill()
            pool.shutdown(cancel_futures=True)


_adapters: Adapters  # of this worker


def _begin(settings: AdapterSettings) -> None:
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
