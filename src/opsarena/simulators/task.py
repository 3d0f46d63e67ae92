"""A task is the set of parameters that defines one version of a simulator's problem."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from opsarena.errors import checking, unknown

_KERNEL_TYPES = {int: np.int32, float: np.float32, bool: np.uint8}


class Task(BaseModel):
    """Declare each parameter as a field, with its range. Kernels read the numeric ones as `state.task.NAME`.

    A task with richer parameters, such as a list of services, extends `dtype` and `write`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    paths: ClassVar[tuple[str, ...]] = ()  # the parameters that may name a file or a folder

    @classmethod
    def dtype(cls) -> np.dtype:
        return np.dtype(list(cls._numeric_fields().items()), align=True)

    def write(self, record: np.void) -> None:
        for name in self._numeric_fields():
            record[name] = getattr(self, name)

    def changed(self, parameters: Mapping[str, Any]) -> Self:
        """This task with some parameters replaced by a user's."""
        for name in parameters:
            if name not in type(self).model_fields:
                raise unknown("scenario parameter", str(name), type(self).model_fields)
        with checking("env.scenario"):
            return self.model_validate({**self.model_dump(), **parameters})

    @classmethod
    def _numeric_fields(cls) -> dict[str, type]:
        kinds: dict[str, Any] = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: _KERNEL_TYPES[kind] for name, kind in kinds.items() if kind in _KERNEL_TYPES}
