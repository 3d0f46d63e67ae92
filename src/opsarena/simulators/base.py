"""The base of the simulators: one record per episode, stepped by compiled kernels."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from opsarena.envs.adapters.text import SpacesText
from opsarena.envs.batch import BatchEnv, Player
from opsarena.errors import unknown
from opsarena.simulators.curriculum import Curriculum, Level
from opsarena.simulators.streams import STREAM, seed_streams
from opsarena.simulators.task import Task
from opsarena.types import Bools, Floats, Ints, Observation, Scene, Step, TextView

TaskT = TypeVar("TaskT", bound=Task)

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def state_dtype(task: type[Task], fields: list[tuple[Any, ...]]) -> np.dtype:
    """A simulator's own `fields`, after those that every simulator has.

    Draw outside events from `events`, the same number whatever is played, so that two policies meet the
    same episode. Draw whatever depends on the actions from `luck`.
    """
    common = [("task", task.dtype()), ("events", STREAM), ("luck", STREAM), ("running", np.uint8)]
    return np.dtype(common + fields, align=True)


def extended_dtype(dtype: np.dtype, task: type[Task], fields: list[tuple[Any, ...]]) -> np.dtype:
    """A state that the kernels of `dtype` can play, with a subclass of its task, and `fields` added or replaced."""
    replaced = ["task", *(name for name, *_ in fields)]
    kept = [(name, dtype[name]) for name in dtype.names or () if name not in replaced]
    return np.dtype([("task", task.dtype()), *kept, *fields], align=True)


class Simulator(BatchEnv, Generic[TaskT]):
    """A subclass names its `tasks`, `dtype` and `spaces`, and hands the batch's `states` to three kernels."""

    tasks: ClassVar[Mapping[str, Any]]  # from easy to hard
    dtype: ClassVar[np.dtype]
    costs: tuple[str, ...] = ()

    def __init__(self, task: str | None, size: int = 1, scenario: Mapping[str, Any] | None = None) -> None:
        task = task or self.middle_task()
        if task not in self.tasks:
            raise unknown("task", task, self.tasks)
        self.task_name = task
        self.task: TaskT = self.tasks[task].changed(scenario or {})
        self.size = size
        self.states = np.zeros(size, dtype=self.dtype)
        self._records: dict[int, np.ndarray] = {}

    @classmethod
    def middle_task(cls) -> str:
        return list(cls.tasks)[(len(cls.tasks) - 1) // 2]

    @abstractmethod
    def reset_states(self, rows: Ints, seeds: Ints) -> None:
        """Set up `rows`, which are blank but for their task, their seeded streams and `running`."""

    @abstractmethod
    def step_states(self, actions: Floats, rewards: Floats, costs: Floats) -> None:
        """Play legal `actions` in the running rows, adding to `rewards` [envs, agents, parts] and to
        `costs` [envs, costs]. Clear `running` to end an episode."""

    @abstractmethod
    def observe_states(self, features: Floats, mask: Bools, active: Bools) -> None:
        """Fill in the zeroed `features` and `mask`. `active` comes set for all agents of running rows."""

    def grade(self, rows: Ints) -> dict[str, Floats]:
        return {}

    def heuristic(self, observation: Observation) -> Floats:
        """The best simple rule that a practitioner would write. It is a baseline if it is defined, as is `blind`."""
        raise NotImplementedError

    def blind(self, mask: Bools) -> Floats:
        """The best rule that reads nothing but the mask."""
        raise NotImplementedError

    def curriculum(self) -> Curriculum | None:
        """A new curriculum that leads up to this task."""
        return None

    def text_view(self) -> TextView:
        return SpacesText(self.spaces, type(self).__name__, {})

    def other_text_views(self) -> dict[str, TextView]:
        """By the names that `model.view` takes. `text_view` is "words"."""
        return {}

    def scene(self, row: int) -> Scene | None:
        """One episode as it stands, hidden parts included, for the `picture.html` of one of our own simulators."""
        return None

    def ladder(self) -> list[Level]:
        """The easier tasks and then this one, a level each."""
        easier = list(self.tasks.values())[: list(self.tasks).index(self.task_name)]
        return [[(task, 1.0)] for task in (*easier, self.task)]

    def candidates(self, observation: Observation) -> tuple[Ints, Floats]:
        """What the planner tries besides the heuristic's action: rows [n], and actions [n, agents, size].

        By default that is every legal action, which suits one agent with one categorical field.
        """
        rows, choices = np.nonzero(observation.mask[:, 0] & observation.active)
        return rows, choices.astype(np.float32).reshape(-1, 1, 1)

    def redraw(self, seeds: Ints) -> None:
        """Give every episode a new future, and leave its present as it is."""
        seed_streams(self.states, np.arange(self.size), seeds)

    def baselines(self) -> dict[str, Player]:
        def blind(env: Any, rng: np.random.Generator) -> Any:
            return lambda observation: env.blind(observation.mask)

        def heuristic(env: Any, rng: np.random.Generator) -> Any:
            return env.heuristic

        players = {"blind": blind, "heuristic": heuristic}
        return {name: players[name] for name in players if getattr(type(self), name) is not getattr(Simulator, name)}

    def fork(self, rows: Ints) -> Self:
        fork = copy(self)
        fork.size = len(rows)
        fork.states = self._bytes[rows].view(self.dtype).reshape(-1)
        fork._observation = None
        return fork

    def state_dict(self) -> dict[str, Any]:
        return {"version": self.version, "states": self._bytes.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bytes[:] = state["states"]
        self._observation = None

    @property
    def _bytes(self) -> np.ndarray:
        """The states as [envs, bytes]. NumPy copies records field by field, which is far slower."""
        return self.states.view(np.uint8).reshape(self.size, self.dtype.itemsize)

    @cached_property
    def _levels(self) -> list[Level]:
        return list(curriculum.levels) if (curriculum := self.curriculum()) else []

    def _blank(self, task: Task) -> np.ndarray:
        if id(task) not in self._records:
            state = np.zeros(1, dtype=self.dtype)
            task.write(state["task"][0])
            state["running"] = True
            self._records[id(task)] = state.view(np.uint8)
        return self._records[id(task)]

    def _reset(self, rows: Ints, seeds: Ints) -> None:
        level = [(self.task, 1.0)] if self.level is None else self._levels[self.level]
        shares = np.cumsum([share for _, share in level])
        # The seed picks the task too, so that it alone still names the episode.
        picks = np.searchsorted(shares, seeds * _GOLDEN_RATIO % 1 * shares[-1], side="right")
        self._bytes[rows] = np.stack([self._blank(task) for task, _ in level])[picks]
        seed_streams(self.states, rows, seeds)
        self.reset_states(rows, seeds)

    def _observe(self) -> Observation:
        team = (self.size, len(self.spec.agents))
        observation = Observation(
            features=np.zeros((*team, self.spec.features), dtype=np.float32),
            mask=np.zeros((*team, self.spec.mask_size), dtype=np.bool_),
            active=np.repeat(self.states["running"][:, None] > 0, team[1], axis=1),
        )
        self.observe_states(observation.features, observation.mask, observation.active)
        return observation

    def _step(self, actions: Floats, illegal: Bools) -> Step:
        was_running = self.states["running"] > 0
        rewards = np.zeros((*illegal.shape, len(self.reward_parts)), dtype=np.float32)
        costs = np.zeros((self.size, len(self.costs)), dtype=np.float32)
        self.step_states(actions, rewards, costs)
        return Step(
            reward_parts=rewards,
            costs=dict(zip(self.costs, costs.T, strict=True)),
            done=was_running & (self.states["running"] == 0),
            truncated=np.zeros_like(illegal),  # the clock is observed, so its end is a true ending
            illegal=illegal,
        )
