"""Translate between Gymnasium's spaces and the flat vectors that policies use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Text, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from opsarena.errors import UsageError
from opsarena.types import Bools, Entities, EnvSpec, Floats

MASK_KEY = "action_mask"
OPEN_REACH = 3.0  # how far a grid goes where there is no bound


def leaves(space: Space, allow_text: bool = False) -> Iterator[Space]:
    """The simple spaces inside `space`, in the order in which Gymnasium flattens them."""
    if isinstance(space, Dict | Tuple):
        for part in space.values() if isinstance(space, Dict) else space:
            yield from leaves(part, allow_text)
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary) or (allow_text and isinstance(space, Text)):
        yield space
    else:
        raise UsageError(
            f"{type(space).__name__} spaces are not supported. Wrap the environment so that it uses "
            "Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple. An observation may also hold Text, "
            "and an action may be a single Text."
        )


def leaf_values(space: Space, value: Any) -> Iterator[Any]:
    """The parts of a nested `value` that go with `leaves(space)`."""
    if isinstance(space, Dict):
        for key, part in space.items():
            yield from leaf_values(part, value.get(key))
    elif isinstance(space, Tuple):
        for part, item in zip(space, value, strict=True):
            yield from leaf_values(part, item)
    else:
        yield value


def batched(space: Space, values: Sequence[Any]) -> Any:
    """Values of `space` as one value, in the form that vector environments use."""
    if isinstance(space, Discrete):
        return np.array(values)
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)


def text_table(rows: Sequence[Sequence[Sequence[str]]]) -> np.ndarray:
    """Each agent's texts in each environment, in the form of `Observation.texts`."""
    return np.fromiter((tuple(own) for row in rows for own in row), dtype=object).reshape(len(rows), -1)


def field_sizes(leaf: Space) -> list[int]:
    """How many choices each categorical field of a simple space has."""
    if isinstance(leaf, Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec.ravel().tolist()
    if isinstance(leaf, MultiBinary):
        return [2] * int(np.prod(leaf.shape))
    return []


def grid(low: float, high: float, points: int) -> Floats:
    """The values that a language model may give to a continuous action."""
    if not np.isfinite(low):
        low = min(0.0, high) - OPEN_REACH
    if not np.isfinite(high):
        high = max(0.0, low) + OPEN_REACH
    return np.linspace(low, high, points).round(12) + 0.0  # never minus zero


class Codec:
    """One agent's observations, masks and actions, to and from their flat form. Text travels beside the features."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.mask_in_observation = isinstance(observation_space, Dict) and MASK_KEY in observation_space.spaces
        self.seen_space = observation_space  # without any mask
        if isinstance(observation_space, Dict):
            self.seen_space = Dict([(key, part) for key, part in observation_space.items() if key != MASK_KEY])
        self.seen_leaves = list(leaves(self.seen_space, allow_text=True))
        numeric = [leaf for leaf in self.seen_leaves if not isinstance(leaf, Text)]
        self.text_count = len(self.seen_leaves) - len(numeric)
        self.has_text = self.text_count > 0
        self._seen = Tuple(numeric) if self.has_text else self.seen_space
        self.measured = [isinstance(leaf, Box) for leaf in numeric for _ in range(spaces.flatdim(leaf))]
        self._leaves = list(leaves(action_space))
        self.choices = [size for leaf in self._leaves for size in field_sizes(leaf)]
        boxes = [leaf for leaf in self._leaves if isinstance(leaf, Box)]
        self.low = [float(bound) for box in boxes for bound in box.low.ravel()]
        self.high = [float(bound) for box in boxes for bound in box.high.ravel()]

    def features(self, observation: Any) -> Floats:
        if self.has_text:
            observation = tuple(value for leaf, value in self._parts(observation) if not isinstance(leaf, Text))
            if not observation:
                return np.zeros(0, dtype=np.float32)
        features = np.asarray(spaces.flatten(self._seen, observation), dtype=np.float32)
        if features.size != len(self.measured):
            raise UsageError(
                f"An observation has {features.size} values, which does not fit the observation space "
                f"{self.observation_space}."
            )
        return features

    def texts(self, observation: Any) -> tuple[str, ...]:
        texts = tuple(value for leaf, value in self._parts(observation) if isinstance(leaf, Text))
        for text in texts:
            if not isinstance(text, str):
                raise UsageError(f"An observation has {text!r:.80} where its space has Text. Give a string.")
        return texts

    def _parts(self, observation: Any) -> Iterator[tuple[Space, Any]]:
        return zip(self.seen_leaves, leaf_values(self.seen_space, observation), strict=True)

    def all_features(self, observations: Sequence[Any]) -> Floats:
        """[observations, features], with short cuts for the two common spaces."""
        space, count = self.seen_space, len(observations)
        if isinstance(space, Discrete):
            features = np.zeros((count, space.n), dtype=np.float32)
            features[np.arange(count), np.array(observations) - space.start] = 1
            return features
        if isinstance(space, Box):
            with suppress(ValueError):  # `features` will say what does not fit
                return np.array(observations, dtype=np.float32).reshape(count, len(self.measured))
        return np.stack(list(map(self.features, observations)))

    def all_masks(self, masks: Sequence[Any]) -> Bools:
        shape = (sum(self.choices),)
        if all(mask is None for mask in masks):
            return np.ones((len(masks), *shape), dtype=np.bool_)
        flat = [mask if getattr(mask, "shape", None) == shape else self.mask(mask) for mask in masks]
        return np.array(flat, dtype=np.bool_)

    def unflattened(self, features: Floats, texts: Sequence[str] = ()) -> Any:
        """The observation again, without any mask that it held. All zeros give each category's first value."""
        own = features[: len(self.measured)]
        numeric = spaces.unflatten(self._seen, own if own.any() else _blank(self._seen)) if self.measured else ()
        if not self.has_text:
            return numeric
        assert len(texts) >= self.text_count, "pass on the observation's texts"
        return _nested(self.seen_space, iter(numeric), iter(texts))

    def mask(self, given: Any) -> Bools:
        """A flat mask from a flat one (sb3-contrib's form) or a nested one (Gymnasium's)."""
        if given is None:
            return np.ones(sum(self.choices), dtype=np.bool_)
        if isinstance(given, Mapping) or (isinstance(given, tuple) and isinstance(self.action_space, Tuple)):
            parts = zip(self._leaves, leaf_values(self.action_space, given), strict=True)
            given = [np.ones(sum(field_sizes(leaf))) if part is None else part for leaf, part in parts]
        mask = _concatenated(given).astype(np.bool_)
        if mask.size != sum(self.choices):
            raise UsageError(
                f"The action mask has {mask.size} entries, but {self.action_space} needs "
                f"{sum(self.choices)}: one for each choice of each field."
            )
        return mask

    def encode(self, action: Any) -> Floats:
        picks: list[Any] = []
        amounts: list[Any] = []
        for leaf, value in zip(self._leaves, leaf_values(self.action_space, action), strict=True):
            flat = np.zeros(0) if value is None else np.ravel(np.asarray(value) - getattr(leaf, "start", 0))
            (amounts if isinstance(leaf, Box) else picks).extend(flat)
        if (len(picks), len(amounts)) != (len(self.choices), len(self.low)):
            raise UsageError(f"{action!r} is not an action of {self.action_space}.")
        return np.array(picks + amounts, dtype=np.float32)

    def decode(self, action: Floats) -> Any:
        fields = len(self.choices)
        return _assemble(self.action_space, iter(action[:fields]), iter(action[fields:]))

    def decode_all(self, actions: Floats) -> list[Any]:
        if isinstance(self.action_space, Discrete):
            return self.decode_batch(actions).tolist()
        return list(map(self.decode, actions))

    def decode_batch(self, actions: Floats) -> Any:
        """In the form that vector environments use."""
        if isinstance(self.action_space, Discrete):
            return actions[:, 0].astype(int) + self.action_space.start
        return batched(self.action_space, self.decode_all(actions))


def _blank(space: Space) -> Floats:
    parts: list[np.ndarray] = []
    for leaf in leaves(space):
        one_hot = isinstance(leaf, Discrete | MultiDiscrete)
        parts += [np.arange(size) == 0 for size in field_sizes(leaf)] if one_hot else [np.zeros(spaces.flatdim(leaf))]
    return np.concatenate([[], *parts], dtype=np.float32)


def _nested(space: Space, numeric: Iterator[Any], texts: Iterator[str]) -> Any:
    if isinstance(space, Dict):
        return {key: _nested(part, numeric, texts) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_nested(part, numeric, texts) for part in space)
    return next(texts if isinstance(space, Text) else numeric)


def _concatenated(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and len(value) and not np.isscalar(value[0]):
        return np.concatenate([_concatenated(part) for part in value])
    return np.ravel(value)


def _assemble(space: Any, picks: Iterator[float], amounts: Iterator[float]) -> Any:
    if isinstance(space, Dict):
        return {key: _assemble(part, picks, amounts) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_assemble(part, picks, amounts) for part in space)
    if isinstance(space, Discrete):
        return int(next(picks)) + int(space.start)
    source = amounts if isinstance(space, Box) else picks
    values = np.fromiter(source, dtype=np.float64, count=int(np.prod(space.shape))).reshape(space.shape)
    if isinstance(space, Box):
        values = np.clip(values if space.dtype.kind == "f" else values.round(), space.low, space.high)
    return (values + getattr(space, "start", 0)).astype(space.dtype)


class Spaces:
    """A team's spaces. Where its agents' differ, each is padded to the one `spec` that holds them all.

    A padded field has a single legal choice, and a padded continuous value is ignored.
    """

    def __init__(self, codecs: Mapping[str, Codec], entities: Entities | None = None) -> None:
        self.codecs = list(codecs.values())
        self.spec = EnvSpec(
            agents=tuple(codecs),
            measured=tuple(map(any, _by_position([codec.measured for codec in self.codecs]))),
            choices=tuple(map(max, _by_position([codec.choices for codec in self.codecs]))),
            low=tuple(map(min, _by_position([codec.low for codec in self.codecs]))),
            high=tuple(map(max, _by_position([codec.high for codec in self.codecs]))),
            entities=entities,
        )
        self.texts = max(codec.text_count for codec in self.codecs)  # in each agent's observation, once padded
        starts = [field.start for field in self.spec.fields]
        self._first_choices = np.zeros(self.spec.mask_size, dtype=np.bool_)
        self._first_choices[starts] = True
        self._mask_places = [
            np.array([start + i for start, n in zip(starts, codec.choices, strict=False) for i in range(n)], int)
            for codec in self.codecs
        ]
        self._action_places = [
            np.r_[: len(codec.choices), len(starts) : len(starts) + len(codec.low)] for codec in self.codecs
        ]

    def features(self, agent: int, observation: Any) -> Floats:
        own = self.codecs[agent].features(observation)
        missing = self.spec.features - own.size
        return np.pad(own, (0, missing)) if missing else own

    def texts_in(self, agent: int, observation: Any) -> tuple[str, ...]:
        own = self.codecs[agent].texts(observation) if self.texts else ()
        return own + ("",) * (self.texts - len(own))

    def mask(self, agent: int, given: Any) -> Bools:
        if len(self.codecs) == 1:
            return self.codecs[0].mask(given)
        mask = self._first_choices.copy()
        mask[self._mask_places[agent]] = self.codecs[agent].mask(given)
        return mask

    def offered_mask(self, agent: int, observation: Any, info: Mapping[str, Any]) -> Any:
        """The mask that came with an observation, as the environment wrote it; None if there is none."""
        return observation[MASK_KEY] if self.codecs[agent].mask_in_observation else info.get(MASK_KEY)

    def encode(self, agent: int, action: Any) -> Floats:
        flat = np.zeros(self.spec.action_size, dtype=np.float32)
        flat[self._action_places[agent]] = self.codecs[agent].encode(action)
        return flat

    def decode(self, agent: int, action: Floats) -> Any:
        return self.codecs[agent].decode(action[self._action_places[agent]])

    def grids(self, agent: int, sizes: Sequence[int]) -> list[Floats]:
        """What each choice of a text view stands for in a flat action, given each field's number of choices."""
        codec, categorical = self.codecs[agent], len(self.spec.choices)
        values: list[Floats] = [np.arange(size, dtype=float) for size in sizes]
        for field, bounds in enumerate(zip(codec.low, codec.high, strict=True), start=categorical):
            values[field] = grid(*bounds, sizes[field])
        return values

    def native(self, agent: int, features: Floats, mask: Bools, texts: Sequence[str] = ()) -> tuple[Any, Bools]:
        """An observation in the agent's own space again, and its own flat mask."""
        codec, own_mask = self.codecs[agent], mask[self._mask_places[agent]]
        observation = codec.unflattened(features, texts)
        if codec.mask_in_observation:
            observation[MASK_KEY] = own_mask.astype(np.int8)
        return observation, own_mask


def _by_position(lists: list[list[Any]]) -> list[list[Any]]:
    """The first items of all the lists, then their second items, for as long as any list lasts."""
    return [[items[i] for items in lists if i < len(items)] for i in range(max(map(len, lists)))]
