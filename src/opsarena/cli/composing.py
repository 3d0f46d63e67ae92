"""Hydra's side of the config: the schemas, the defaults that suit a run, and readable errors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from opsarena.envs.factory import for_a_language_model, takes_text, with_files_read
from opsarena.envs.settings import AdapterSettings, RemoteSettings, SimulatorSettings
from opsarena.envs.text.settings import GameSettings, PromptsSettings
from opsarena.errors import UsageError, unknown
from opsarena.evaluation.settings import EvalSettings
from opsarena.policies.settings import LanguageSettings, NetworkSettings
from opsarena.training.config import ALGORITHMS, HubSettings, LoggerSettings, RunConfig, TrainerSettings, parse_env

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries `conf` inside the package; a checkout has it at the top.
CONF = str(_PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf")

SCHEMAS: dict[str, dict[str, type]] = {
    "env": {
        "simulator": SimulatorSettings,
        "foreign": AdapterSettings,
        "remote": RemoteSettings,
        "prompts": PromptsSettings,
        "game": GameSettings,
    },
    "algo": dict(ALGORITHMS),
    "model": {"network": NetworkSettings, "language": LanguageSettings},
    "trainer": {"trainer": TrainerSettings},
    "logger": {"logger": LoggerSettings},
    "eval": {"eval": EvalSettings},
    "hub": {"hub": HubSettings},
}
GROUPS = ("env", "algo", "model", "trainer", "logger", "experiment", "debug")
_BARE_PATH = re.compile(
    r"""^(run|run_dir|resume|init_from|vec_normalize|(?:\w+\.)?url|model\.name|env\.data|env\.\w+_file)=(?!null$)([^'"\[,\\]+)$"""
)
# The sections whose keys the user names.
OPEN_SECTIONS = (
    "env.kwargs.",
    "env.scenario.",
    "env.text.",
    "env.choices.",
    "env.fixed.",
    "eval.endpoints.",
    "algo.cost_limits.",
    "eval.baselines.",
)


def _suit(choices: Any, *, _root_: DictConfig) -> Any:
    """`${suit:{simulator: A, foreign: B, language: C}}` is the value for this kind of run.

    The first entry that applies wins: `text` (the environment takes a model's own words), `written` (replies are not
    picked from a list), `sampled` (GRPO's groups cannot be every action), `language`, the environment's own name, and
    then its kind.
    """
    if "text" in choices and _takes_text(_root_):
        return choices["text"]
    free = getattr(_root_.model, "decoding", "") == "free"
    if "written" in choices and free:
        return choices["written"]
    if "sampled" in choices and (free or _root_.algo.groups == "episode"):
        return choices["sampled"]
    kind = "simulator" if "task" in _root_.env.keys() else "foreign"  # noqa: SIM118
    return next(choices[key] for key in (_root_.model.kind, _root_.env.name, kind) if key in choices)


def _takes_text(config: DictConfig) -> bool:
    """An adapted environment has to be opened to find out, which is done once."""
    if config.model.kind != "language":
        return False
    known = OmegaConf.get_cache(config)["takes_text"]
    if (key := str(env := resolved(config.env))) not in known:
        settings = parse_env(env)
        if isinstance(settings, RemoteSettings):
            settings = for_a_language_model(with_files_read(settings))
        known[key] = takes_text(settings)
    return known[key]


def choices_of(group: str) -> list[str]:
    return sorted(path.stem for path in Path(CONF, group).glob("*.yaml"))


def group_list() -> str:
    """For `--help`. Hydra's own list would show the schemas too."""
    return "\n".join(f"  {group}: {', '.join(choices_of(group))}" for group in GROUPS)


OmegaConf.register_new_resolver("suit", _suit, replace=True)
ConfigStore.instance().store("run", RunConfig, group="schema", package="_global_")
for _schemas in SCHEMAS.values():
    for _name, _schema in _schemas.items():
        ConfigStore.instance().store(_name, _schema, group="schema")


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Let keys that the user names, such as a cost or a baseline, be set with or without Hydra's `+`.

    Paths are quoted, or Hydra would read `2026_01` as a number and refuse `lr=0.1`.
    """
    words = [f"++{word.lstrip('+')}" if word.lstrip("+").startswith(OPEN_SECTIONS) else word for word in arguments]
    return [_BARE_PATH.sub(r"\1='\2'", word) for word in words]


def resolved(config: DictConfig) -> dict[str, Any]:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]


def composed(arguments: Sequence[str]) -> dict[str, Any]:
    """The training config for these overrides, as plain data."""
    with readable_errors(), initialize_config_dir(CONF, version_base="1.3"):
        return resolved(compose("train", for_hydra(arguments)))


@contextmanager
def readable_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        raise unknown(group or "config", name, error.options or []) from error
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} needs a value: pass {error.full_key}=...") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error) from error


def _explained(error: BaseException) -> UsageError:
    cause = error.__cause__ or error.__context__ or error
    inner: BaseException | None = cause
    while isinstance(inner, OmegaConfBaseException):
        inner = inner.__cause__ or inner.__context__
    if isinstance(inner, UsageError):  # from `suit`
        return inner
    text = str(error)
    if match := re.match(r"Could not override '(.+?)'", text):
        section, _, _ = match[1].rpartition(".")
        kind = getattr(cause, "object_type", None)
        keys = [
            *getattr(kind, "__dataclass_fields__", ()),
            *([] if section else ["experiment", "debug", "resume"]),
        ]
        return unknown("key", match[1], [f"{section}.{key}".lstrip(".") for key in keys])
    if isinstance(cause, OmegaConfBaseException):
        return UsageError(f"{cause.full_key}: {str(cause).splitlines()[0]}")
    return UsageError(" ".join(text.splitlines()[:2]))
