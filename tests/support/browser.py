import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from support.servers import free_port, is_listening, wait_until

PATIENCE = int(os.environ.get("BROWSER_SECONDS", 240)) * 1000
DESKTOP, PHONE = {"width": 1240, "height": 900}, {"width": 390, "height": 844}


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        for device, size in {"phone": PHONE, "desktop": DESKTOP}.items():
            page.set_viewport_size(size)
            page.wait_for_timeout(700)  # for charts to take their new width
            page.screenshot(path=Path(folder, f"{name}_{device}.png"), full_page=True)


@contextmanager
def running(*words, **options):
    """A Python module that serves on the port that takes the place of `{}`."""
    port = free_port()
    command = [sys.executable, "-m", *(word.format(port) for word in words)]
    process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port), PATIENCE / 1000)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
