"""A saved run may name code to import, or a server to play on. Those are used only with the user's say-so."""

import re
from collections.abc import Collection

from opsarena.envs.settings import EnvSettings, ForeignSettings, RemoteSettings
from opsarena.errors import UsageError
from opsarena.evaluation.settings import EvalSettings

_PETTINGZOO_GAME = re.compile(r"pettingzoo\.(classic|butterfly|sisl|atari)\.\w+_v\d+")
_GYMNASIUM_WRAPPER = re.compile(r"gymnasium\.wrappers:(?!Record)[A-Z]\w+")  # the recorders write files


def require_trust(env: EnvSettings, evaluation: EvalSettings, given: Collection[str]) -> None:
    """Refuse outside code unless its key is among those `given` on the command line."""
    code = {f"eval.baselines.{name}": reference for name, reference in evaluation.baselines.items()}
    if isinstance(env, ForeignSettings):
        if ":" in env.id or (env.name == "pettingzoo" and not _PETTINGZOO_GAME.fullmatch(env.id)):
            code["env.id"] = env.id
        names = [str(name) for entry in env.wrappers for name in (entry if isinstance(entry, dict) else [entry])]
        if outside := [name for name in names if not _GYMNASIUM_WRAPPER.fullmatch(name)]:
            code["env.wrappers"] = str(outside)
    if isinstance(env, RemoteSettings):
        code.pop("env.id", None)  # a mere label
        code["env.url"] = env.url
    for key, reference in code.items():
        if not any(key == named or key.startswith(f"{named}.") for named in given):
            raise UsageError(
                f"The run names code outside opsarena: {key}={reference}. If you trust it, pass that on the "
                "command line yourself, or trust_code=true."
            )
