"""TextArena, GEM and reasoning-gym. Each is an extra, and is imported only when it is played."""

from functools import partial

from opsarena.envs.text.episodes import EpisodeBatch
from opsarena.envs.text.settings import GameSettings
from opsarena.errors import UsageError
from opsarena.imports import require_extra


def make_games(settings: GameSettings, size: int) -> EpisodeBatch:
    if settings.name == "textarena":
        require_extra("textarena", "textarena")
        from opsarena.envs.text.games.textarena import TextArenaEnv

        return EpisodeBatch(partial(TextArenaEnv, settings), settings, size, settings.label)
    if settings.opponent or settings.listed_moves_only:
        raise UsageError(f"env.opponent and env.listed_moves_only are for env=textarena, and not env={settings.name}.")
    if settings.name == "gem":
        require_extra("gem", "gem")
        from opsarena.envs.text.games.gem import GemEnv

        return EpisodeBatch(partial(GemEnv, settings), settings, size, settings.label)
    require_extra("reasoning-gym", "reasoning_gym")
    from opsarena.envs.text.games.reasoning_gym import ReasoningBatch

    return ReasoningBatch(settings, size, settings.label)
