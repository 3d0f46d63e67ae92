"""Settings are dataclasses, so Hydra can use them as schemas, that check their values when built."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Annotated, Any, TypeVar, cast, dataclass_transform
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

T = TypeVar("T")

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def settings(cls: type[T]) -> type[T]:
    config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)
    return cast(type[T], dataclass(cls, config=config, kw_only=True))


def one_of(*options: str) -> AfterValidator:
    """`Annotated[str, one_of(...)]` stands in for `Literal`, which OmegaConf cannot read."""

    def check(value: str) -> str:
        if value not in options:
            raise ValueError(f"choose from {', '.join(options)}")
        return value

    return AfterValidator(check)


def _plain_url(url: str) -> str:
    """An address is saved and shown, so it must hold no secret."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise ValueError("give http://HOST:PORT/PATH or https://..., with no password or query")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_plain_url)]


def flatten(data: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from flatten(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
