"""A further rank of a run. The process that starts it sends the config on standard input, and keeps that open."""

import json
import os
import sys
import threading
from contextlib import suppress

from opsarena.cli.exits import exit_status
from opsarena.errors import Stopped
from opsarena.training.config import parse_config
from opsarena.training.outside_code import FOR_TRAINING, trusting_config


def _exit_with_starter() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    message = json.loads(sys.stdin.readline())
    config = parse_config(message["config"])
    threading.Thread(target=_exit_with_starter, daemon=True).start()
    with exit_status(), trusting_config(config, FOR_TRAINING, message["trust_code"]), suppress(Stopped):
        from opsarena.training.run import join

        join(config)  # the first rank reports a stop
