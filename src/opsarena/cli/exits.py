"""Turn the way a command ends into its exit status."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from opsarena.errors import Stopped, UsageError

USAGE = 2


@contextmanager
def exit_status() -> Iterator[None]:
    """2 for the user's mistake, 128 plus the signal for a stop; anything else keeps its traceback."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Warning: %(message)s"))
    logger = logging.getLogger("opsarena")
    logger.handlers, logger.propagate = [handler], False
    try:
        yield
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(USAGE)
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
