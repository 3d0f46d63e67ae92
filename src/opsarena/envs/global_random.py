"""Many environments draw from the global generators, so episodes played side by side would disturb one another."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def global_state() -> int:
    """It changes whenever `random` or `np.random` is drawn from."""
    _, keys, *rest = np.random.get_state()  # noqa: NPY002
    return hash((random.getstate(), np.asarray(keys).tobytes(), *rest))


class GlobalRandom:
    """A state of its own for `random` and `np.random`."""

    def __init__(self, seed: int | str) -> None:
        python = random.Random(seed)
        numpy = np.random.RandomState(python.getrandbits(32))
        self._state: tuple[Any, Any] = python.getstate(), numpy.get_state()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def around(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            with self.in_use():
                return function(argument)

        return call

    def _swap(self) -> None:
        (python, numpy), self._state = self._state, (random.getstate(), np.random.get_state())  # noqa: NPY002
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
