"""Settings for a whole process, which a command makes and the library leaves alone."""

import ctypes
import gc
import logging
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_memory() -> None:
    gc.set_threshold(200_000)  # collecting as often as usual would add seconds to importing PyTorch and Lightning
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory, or each update would hand its tensors back to the system and the next fault them in.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def print_warnings() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Warning: %(message)s"))
    logger = logging.getLogger("opsarena")
    logger.handlers, logger.propagate = [handler], False
