"""One visitor's episode, which they step by hand or leave to a policy."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opsarena.envs.baselines import baselines_of
from opsarena.envs.settings import EnvSettings
from opsarena.errors import UsageError, unknown
from opsarena.policies.store import read_policy, require_fit
from opsarena.report.pages import render
from opsarena.report.replay import MOST_STEPS, Recorder, picture_of
from opsarena.types import Floats

Picks = dict[tuple[int, int], float]  # by agent and field


class Blank(NamedTuple):
    """A field of an action in which there is a choice to make."""

    agent: int
    field: int
    label: str
    choices: list[tuple[str, float]]  # the legal ones: their words, and their values


class Game:
    def __init__(self, settings: EnvSettings, policy: str | Path, seed: int, task_text: str = "") -> None:
        """`policy` is a baseline's name or a policy's folder."""
        self.env: Any = settings.make_arrays(1)
        self.simulator = picture_of(settings)
        if task_text.strip() and hasattr(self.env, "pose"):
            self.env.pose(task_text)
        self.recorder = Recorder(self.env, settings.text_view(self.env.spaces))
        if isinstance(policy, Path):
            require_fit(policy, self.env)
            player = self.recorder.narrated(read_policy(policy, env=settings), "greedy")
        elif (player := baselines_of(self.env).get(policy)) is None:  # type: ignore[assignment]
            raise unknown("policy", policy, baselines_of(self.env))
        self.env.reset(np.array([seed]))
        self.recorder.open()
        self._rule = player(self.env, np.random.default_rng(seed))

    @property
    def over(self) -> bool:
        return not self.env.observe().active.any() or len(self.recorder.frames) > MOST_STEPS

    def blanks(self) -> list[Blank]:
        return [] if self.over else [blank for blank in self._fields() if len(blank.choices) > 1]

    def play_policy(self) -> None:
        self._require_running()
        self._step(self._rule(self.env.observe()))

    def play_by_hand(self, picks: Picks) -> None:
        """The policy looks at the step too, so that its memory keeps up."""
        self._require_running()
        actions = np.zeros((1, len(self.env.spec.agents), self.env.spec.action_size), dtype=np.float32)
        for agent, field, label, choices in self._fields():
            values = [value for _, value in choices]
            if (pick := picks.get((agent, field), values[0])) not in values:
                raise UsageError(f"That is not a legal choice for {label}.")
            actions[0, agent, field] = pick
        self._rule(self.env.observe())
        self.recorder.overrule(actions)
        self._step(actions)

    def html(self) -> str:
        frames, finished = self.recorder.frames, not self.env.observe().active.any()
        score = self.env.grade(np.arange(1)).get("score", [None])[0] if finished else None
        state = {"finished": finished, "cut": self.over and not finished, "score": score}
        return render("game.html", frame=frames[-1], number=len(frames) - 1, simulator=self.simulator, **state)

    def close(self) -> None:
        self.env.close()

    def _fields(self) -> list[Blank]:
        [masks], [active] = self.env.observe()[1:3]
        spec, fields = self.env.spec, []
        for agent in np.flatnonzero(active).tolist():
            replies = self.recorder.view.replies(agent)
            grids = self.env.spaces.grids(agent, [len(words) for words in replies])
            for field, (words, values) in enumerate(zip(replies, grids, strict=True)):
                legal = masks[agent, spec.fields[field]] if field < len(spec.choices) else [True] * len(words)
                choices = zip(words, values.tolist(), legal, strict=False)
                key, colon, _ = words[0].partition('": ')  # of a JSON reply
                shown = [
                    (_bare(text.removeprefix(key + colon) if colon else text), value)
                    for text, value, ok in choices
                    if ok
                ]
                label = _bare(key) if colon else f"field {field + 1}" if len(replies) > 1 else "action"
                fields.append(Blank(agent, field, f"{spec.agents[agent]}: " * (len(spec.agents) > 1) + label, shown))
        return fields

    def _step(self, actions: Floats) -> None:
        observation = self.env.observe()
        self.recorder.watch(observation, actions, self.env.step(actions))

    def _require_running(self) -> None:
        if self.over:
            raise UsageError("The episode is over. Reset to play another.")


def _bare(words: str) -> str:
    return words.strip(' ,{}"').removeprefix("Action: ")
