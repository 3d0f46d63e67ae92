"""No wait on an outside service lasts for ever."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

ANSWER_SECONDS = 120.0  # for a service that has no setting of its own
STOP_SECONDS = 6.0  # for one that is told of a stop, since a scheduler's SIGKILL soon follows its SIGTERM


def within(seconds: float, call: Callable[[], T]) -> T:
    """What `call` returns or raises, or else `TimeoutError`. A late call is left to a thread that cannot delay exit.

    A client's own time-out will not do: it applies to each read of each try, and a database's driver has none.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    if not wait([outcome], min(seconds, threading.TIMEOUT_MAX)).done:
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    return outcome.result()


@cache
def limit_hub_waits() -> None:
    """Call it before anything that may reach the Hugging Face Hub, most of whose requests have no time-out."""
    from huggingface_hub.utils import _http

    make_client = _http._GLOBAL_CLIENT_FACTORY  # the user's, if they have set one

    def limit(request: Any) -> None:
        given = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: seconds or ANSWER_SECONDS for phase, seconds in given.items()}

    def make_limited_client() -> Any:
        client = make_client()
        client.event_hooks["request"].append(limit)
        return client

    _http.set_client_factory(make_limited_client)
