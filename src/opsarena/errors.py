"""The exceptions that end a command without a traceback, and help in wording them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from pydantic import ValidationError


class UsageError(ValueError):
    """A mistake that the user can put right. The message gives the cause and the remedy."""


class NotReplayable(UsageError):
    """The same seed and actions gave another episode."""


class Diverged(UsageError, FloatingPointError):
    """Training's numbers are no longer finite."""


class Stopped(BaseException):
    """A signal ended the run, after it had saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(signal, message)
        self.signal, self.message = signal, message


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest one."""
    known = list(known)
    if nearest := get_close_matches(name, known, n=1):
        return UsageError(f"Unknown {kind} '{name}'. Did you mean '{nearest[0]}'?")
    return UsageError(f"Unknown {kind} '{name}'. Choose from: {', '.join(known) or 'none here'}.")


@contextmanager
def checking(section: str) -> Iterator[None]:
    """Turn a failed validation into one line that names the key under `section`."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(filter(None, [section, *map(str, problem["loc"])]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise UsageError(f"Unknown key '{key}'.") from error
        given = f"={problem['input']!r:.80}" if isinstance(problem["input"], str | int | float) else ""
        given *= not key.endswith(("url", "key_variable"))  # where a secret may have been put by mistake
        raise UsageError(f"{key}{given}: {message}" if key else message) from error


def require_format(path: object, found: object, latest: int) -> None:
    """Refuse a file that a later release wrote. Migrations of older formats belong with each reader."""
    if found not in range(1, latest + 1):
        raise UsageError(f"{path} has format {found!r}, and this release reads up to {latest}. Upgrade opsarena.")
