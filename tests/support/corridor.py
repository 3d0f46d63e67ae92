"""An OpenEnv server that knows nothing of opsarena."""

import random
from typing import Literal

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Move(Action):
    direction: Literal["left", "right"]
    shout: str = ""


class Pick(Action):
    direction: str


class View(Observation):
    place: list[float]  # the walker's, and then the door's
    note: str = ""


class Corridor(Environment):
    """Ten steps, each of which pays 1 if it is towards the door."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.rng, self.steps = random.Random(seed), 0
        return self.show(None)

    def step(self, action, timeout_s=None, **kwargs):
        self.steps += 1
        return self.show(float((action.direction == "right") == (self.place[1] > self.place[0])))

    def show(self, reward):
        self.place = [self.rng.random(), self.rng.random()]
        return View(place=self.place, reward=reward, done=self.steps == 10)

    @property
    def state(self):
        return State(step_count=self.steps)


def corridor(sessions=64, action=Move, environment=Corridor):
    return create_fastapi_app(environment, action, View, max_concurrent_envs=sessions)
