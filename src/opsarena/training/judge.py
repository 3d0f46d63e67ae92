"""One set of held-out episodes, on which any player can be put to the test."""

from pathlib import Path

import torch

from opsarena.envs.baselines import random
from opsarena.envs.batch import Player
from opsarena.envs.factory import make_env, make_text_view
from opsarena.envs.seeds import held_out_seeds
from opsarena.envs.settings import EnvSettings, ForeignSettings, RemoteSettings
from opsarena.envs.tally import Episodes
from opsarena.errors import UsageError
from opsarena.evaluation.episodes import play
from opsarena.evaluation.players import table_baselines
from opsarena.evaluation.settings import EvalSettings
from opsarena.policies.actor import as_player
from opsarena.policies.base import Policy
from opsarena.policies.store import policy_folder, read_policy, require_fit
from opsarena.report.replay import Recorder, Take, record

SIMULATED_AT_ONCE, FOREIGN_AT_ONCE = 1000, 32


class Judge:
    def __init__(
        self, env: EnvSettings, settings: EvalSettings, stream: range, episodes: int, device: torch.device
    ) -> None:
        self.env_settings, self.settings, self.device = env, settings, device
        self.seeds = held_out_seeds(stream, settings.seed, episodes)
        self.env = make_env(env, min(episodes, _at_once(env)))
        self.view = make_text_view(env, self.env.spaces)
        self.baselines = table_baselines(self.env, settings)
        self.opponent = self._opponent(settings.opponent)

    def play(self, player: Player) -> Episodes:
        return play(self.env, player, self.seeds, self.opponent)

    def play_policy(self, policy: Policy) -> Episodes:
        return self.play(as_player(policy, self.settings.mode))

    def replay(self, player: Player | Policy) -> Take:
        """The first episode, step by step."""
        recorder = Recorder(self.env, self.view)
        if isinstance(player, Policy):
            player = recorder.narrated(player, self.settings.mode)
        return record(recorder, player, int(self.seeds[0]), self.opponent)

    def load(self, folder: Path) -> Policy:
        """A saved policy, once it is known to fit, that takes its text view from this environment."""
        require_fit(folder, self.env.spaces)
        return read_policy(folder, self.device, self.env_settings)

    def _opponent(self, name: str) -> Player | None:
        if name == "self":
            return None
        if len(self.env.layout.agents) == 1:
            raise UsageError(f"eval.opponent={name} needs an environment with several agents.")
        if name == "random":
            return random
        return as_player(self.load(policy_folder(name)), self.settings.mode)

    def close(self) -> None:
        self.env.close()


def _at_once(env: EnvSettings) -> int:
    if isinstance(env, RemoteSettings):
        return env.sessions
    return FOREIGN_AT_ONCE if isinstance(env, ForeignSettings) else SIMULATED_AT_ONCE
