"""Whatever an outside environment hands over is copied, converted and checked here, before it is called again.

What can mean only one thing is accepted, such as `np.array([1.0])` for a reward. The rest is a `Fault`, to which the
batch adds the seed and the step. Each function's first lines are for clean values, since they run at every step.
"""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Space, Tuple

from opsarena.envs.text.types import Turn
from opsarena.errors import UsageError
from opsarena.types import Bools, Floats

Info = Mapping[str, Any]

LARGEST = float(np.finfo(np.float32).max)  # learning is in float32
FAILED_ROW = "opsarena_row"  # the attribute by which an exception says which environment of a batch it came from
RETURNS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}

_FINITE = "It must be one finite number, within float32's range."
_FLOAT32 = np.dtype(np.float32)
_PLAIN = (float, int)  # which float64 and bool are too
_CONTAINERS = (np.ndarray, list, tuple)
_NOT_NUMBERS = (TypeError, ValueError, OverflowError, RuntimeError)  # the last is PyTorch's


class Fault(UsageError):
    """`what` was handed over, and cannot be used."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(what, remedy)
        self.what, self.remedy = what, remedy

    def __str__(self) -> str:
        return f"Cannot use {self.what}. {self.remedy}"


def locate(error: Exception, source: str, where: str) -> None:
    """Raise a `Fault` again with its place. Any other error is the environment's own, and gets that as a note."""
    if isinstance(error, Fault):
        raise UsageError(f"{source} gave {error.what} at {where}. {error.remedy}") from error
    error.add_note(f"{source} raised that at {where}.")


def shown(value: Any) -> str:
    """On one short line."""
    text = " ".join((reprlib.repr(value) if isinstance(value, list | dict) else repr(value)).split())
    return text if len(text) <= 160 else f"{text[:110]} ... {text[-45:]}"


def returned(result: Any, method: str) -> Any:
    """What Gymnasium's or PettingZoo's `reset` or `step` returned, if it has the right number of parts."""
    parts = RETURNS[method]
    if isinstance(result, (tuple, list)) and len(result) == len(parts):
        return result
    raise Fault(f"{shown(result)} from {method}()", f"It must return ({', '.join(parts)}), unlike in the old Gym API.")


def transition(result: Any) -> tuple[Any, float, bool, bool, Info]:
    """From Gymnasium's `step`. The observation is as it came."""
    is_whole = type(result) is tuple and len(result) == 5
    observation, reward, terminated, truncated, info = result if is_whole else returned(result, "step")
    if terminated is not False or truncated is not False:
        terminated, truncated = flag(terminated, "`terminated`"), flag(truncated, "`truncated`")
    if not (isinstance(reward, _PLAIN) and -LARGEST <= reward <= LARGEST):
        reward = number(reward, "a reward")
    return observation, float(reward), terminated, truncated, info if type(info) is dict else mapping(info, "info")


def number(value: Any, name: str) -> float:
    result = value if type(value) is float else _scalar(value)
    if result is None or not -LARGEST <= result <= LARGEST:
        raise Fault(f"{shown(value)} as {name}", _FINITE)
    return result


def flag(value: Any, name: str) -> bool:
    if value is None or type(value) in (bool, np.bool_):
        return bool(value)
    result = None if isinstance(value, str) else _scalar(value)
    if result is None or math.isnan(result):
        raise Fault(f"{shown(value)} as {name}", "It must be True or False.")
    return bool(result)


def mapping(value: Any, name: str) -> Mapping[Any, Any]:
    """It is not copied, so take what is needed from it at once."""
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if value is not None:
        raise Fault(f"{shown(value)} as {name}", "It must be a dict.")
    return {}


def costs_in(info: Info) -> dict[str, float]:
    costs = named_numbers(info["costs"], 'info["costs"]') if "costs" in info else {}
    if "cost" in info:
        costs["cost"] = number(info["cost"], 'info["cost"]')
    return costs


def named_numbers(value: Any, name: str) -> dict[str, float]:
    return {str(key): number(each, f'{name}["{key}"]') for key, each in mapping(value, name).items()}


def grade(value: Any, name: str = 'info["score"]') -> float:
    """A score or a metric. NaN stands for none."""
    result = math.nan if value is None else _scalar(value)
    if result is None:
        raise Fault(f"{shown(value)} as {name}", "Policies are compared by that, so make it a number, or rename it.")
    return result


def category(space: Discrete, start: int, size: int, value: Any) -> int:
    """The place of an observation among a Discrete space's values, which are `size` from `start` on."""
    if type(value) is int and start <= value < start + size:
        return value - start
    whole = _scalar(value)
    if whole is None or not start <= whole < start + size or whole % 1:
        raise misfit(space, value, f"It must be a whole number from {start} to {start + size - 1}.")
    return int(whole) - start


def one_hot(space: Discrete, start: int, size: int, value: Any) -> Floats:
    features = np.zeros(size, dtype=np.float32)
    features[category(space, start, size, value)] = 1
    return features


def numbers(space: Space, size: int, value: Any) -> Floats:
    """An observation's `size` numbers, flat. They may lie outside a Box's bounds, which policies do not rely on."""
    try:
        if type(value) is np.ndarray and value.shape == (size,):
            return value.astype(np.float32)
        if value is not None:  # NumPy would make it NaN
            return np.array(value, dtype=np.float32).reshape(size)
    except _NOT_NUMBERS:
        pass
    raise misfit(space, value, f"It must hold {size:,} number(s).")


def number_bytes(space: Space, size: int, value: Any) -> bytes:
    """Those of `numbers`, which are the quickest copy to make and to join."""
    is_clean = type(value) is np.ndarray and value.dtype is _FLOAT32 and value.size == size
    return (value if is_clean else numbers(space, size, value)).tobytes()


def one_hots(space: MultiDiscrete, value: Any) -> Floats:
    """An observation as one one-hot vector after another."""
    sizes = space.nvec.ravel().astype(int)
    with suppress(*_NOT_NUMBERS):
        places = np.array(value, dtype=float).reshape(sizes.size) - space.start.ravel()
        if ((places >= 0) & (places < sizes) & (places == places.round())).all():
            features = np.zeros(sizes.sum(), dtype=np.float32)
            features[sizes.cumsum() - sizes + places.astype(int)] = 1
            return features
    raise misfit(space, value, "It must hold a whole number for each field, within that field's range.")


def items(space: Dict | Tuple, keys: list[Any], value: Any) -> list[Any]:
    """The parts of an observation. A dict may have others too."""
    try:
        if len(value) == len(keys) or isinstance(value, Mapping):
            return [value[key] for key in keys]
    except (TypeError, LookupError):
        pass
    raise misfit(space, value, "It must be nested as that space is.")


def text(space: Space, value: Any) -> str:
    if not isinstance(value, str):
        raise misfit(space, value, "It must be a string.")
    return value


def mask(space: Space, size: int, value: Any) -> bytes:
    """A byte for each of an action space's `size` choices, from an array or from nested lists of them."""
    is_flat_bytes = type(value) is np.ndarray and value.itemsize == 1 and value.shape == (size,)
    if is_flat_bytes and not (copy := value.tobytes()).strip(b"\0\1"):
        return copy
    remedy = "It must hold only 1, for an action that is allowed, and 0."
    with suppress(*_NOT_NUMBERS):
        entries = _concatenated(value)
        allowed = entries == 1
        if np.count_nonzero(allowed | (entries == 0)) == entries.size:
            if entries.size == size:
                return allowed.tobytes()
            remedy = f"It has {entries.size} entries, and needs {size}: one for each choice of each field."
    raise Fault(f"{shown(value)} as the action mask for {shown(space)}", remedy)


def turn(value: Any) -> Turn:
    """With messages of its own, since an environment may go on changing the ones that it keeps."""
    with suppress(*_NOT_NUMBERS):
        if isinstance(value, Turn) and all("role" in message for message in value.messages):
            return replace(value, messages=list(map(dict, value.messages)), tools=tuple(value.tools))
    raise Fault(f"{shown(value)} as a turn", 'It must be an opsarena.Turn, whose messages are dicts with a "role".')


def require_finite(spaces: list[Space], features: Floats) -> None:
    """This check and the next are far quicker on a whole batch, whose arrays begin [envs, agents]."""
    if np.count_nonzero(finite := np.isfinite(features)) < finite.size:
        row, agent, _ = np.argwhere(~finite)[0]
        raise in_row(row, misfit(spaces[agent], features[row, agent], "It must have no NaN or infinity."))


def require_choice(fields: list[slice], masks: Bools, active: Bools) -> None:
    for field in fields:
        if np.count_nonzero(stuck := active & ~masks[..., field].any(axis=-1)):
            fault = Fault("an action mask that allows nothing", "Allow an action, or end the episode.")
            raise in_row(np.argwhere(stuck)[0, 0], fault)


def column(values: Any, name: str, size: int) -> Floats:
    """A vector environment's rewards, flags or costs."""
    try:
        result = np.array(values, dtype=float).reshape(size)
    except _NOT_NUMBERS as error:
        raise Fault(f"{shown(values)} as {name}", f"It must hold a number for each of {size} environments.") from error
    if not np.abs(result).max() <= LARGEST:
        row = np.argmin(np.abs(result) <= LARGEST)
        raise in_row(row, Fault(f"{result[row]} as {name}", _FINITE))
    return result


def flags(values: Any, name: str, size: int) -> Bools:
    """It may be the environment's own array."""
    is_clean = type(values) is np.ndarray and values.dtype == np.bool_ and values.shape == (size,)
    return values if is_clean else column(values, name, size) != 0


def cost_columns(info: Info, size: int) -> dict[str, Floats]:
    """A key that begins with an underscore says which environments gave the one that does not."""
    costs = {**mapping(info.get("costs"), 'info["costs"]'), **({"cost": info["cost"]} if "cost" in info else {})}
    return {name: column(cost, f"the cost '{name}'", size) for name, cost in costs.items() if not name.startswith("_")}


def in_row(row: int | np.integer, error: Exception) -> Exception:
    setattr(error, FAILED_ROW, int(row))
    return error


def misfit(space: Space, value: Any, remedy: str) -> Fault:
    return Fault(f"{shown(value)} as an observation of {shown(space)}", remedy)


def _scalar(value: Any) -> float | None:
    """The number in a number, or in an array or a list that holds just one."""
    try:
        return float(np.asarray(value).item() if isinstance(value, _CONTAINERS) else value)
    except _NOT_NUMBERS:
        return None


def _concatenated(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and len(value) and not np.isscalar(value[0]):
        return np.concatenate([_concatenated(part) for part in value])
    return np.asarray(value).ravel()
