"""Settings for a whole process, which a command makes and the library leaves alone."""

import gc
import logging


def tune_memory() -> None:
    gc.set_threshold(200_000)  # collecting as often as usual would add seconds to importing PyTorch and Lightning
    # glibc keeps freed memory up to twice the largest block yet freed, of at most 32 MB. Otherwise each minibatch
    # would hand its tensors back to the system, and the next would fault them in again.
    bytes(31 * 2**20)


def print_warnings() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Warning: %(message)s"))
    logger = logging.getLogger("opsarena")
    logger.handlers, logger.propagate = [handler], False
