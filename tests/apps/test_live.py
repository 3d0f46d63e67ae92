"""Against a mock of an OpenAI-compatible endpoint."""

import json
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

from opsarena.cli import live
from opsarena.simulators.delegation import Delegation, similarity
from support.markup import HOSTILE, Page
from support.runs import call, refusal
from support.servers import mock

KEY = "sk-made-up-0123"
CRITERIA = ("technical_depth", "specificity", "actionability", "coverage")


def said(text):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}}]}


def marks(first, second):
    return json.dumps({"first": dict.fromkeys(CRITERIA, first), "second": dict.fromkeys(CRITERIA, second)})


def sound(role, request):
    """The judge gives the routed answer 4 and the generalist's 2, and then adds 1 to whichever is first."""
    if role.startswith("You compare"):
        routed_first = '"first": "merged' in request
        return said(f"```json\n{marks(5, 2) if routed_first else marks(3, 4)}\n```")
    if "JSON" in role:
        return said(
            '{"task": "Tune the queue"}' if "realistic" in request else '{"name": "ml", "description": "Models."}'
        )
    return said(f"{'merged' if 'notes' in request else 'plain'} {HOSTILE} {KEY}")


@pytest.fixture(autouse=True)
def without_an_encoder(monkeypatch, tmp_path):
    def embed(texts, encoder):
        vectors = np.array([np.random.default_rng(zlib.crc32(text.encode())).random(8) for text in texts])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(similarity, "embed", embed)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def run(reply, *words):
    def respond(request, body):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        return reply(*(message["content"] for message in json.loads(body)["messages"]))

    with mock(respond) as url:
        call(live, f"live.url={url}/v1", "live.model=m", "live.retries=0", "live.timeout=1", "run_dir=out", *words)


def record():
    return json.loads(Path("out/live.json").read_text())


def assert_no_key(capsys):
    assert KEY not in "".join([*capsys.readouterr(), *(path.read_text() for path in Path("out").iterdir())])


def test_judging_in_both_orders_cancels_a_preference_for_the_first(capsys):
    run(sound, f"task={HOSTILE}")
    means, [trial] = record()["means"], record()["trials"]
    assert (means["routed"]["coverage"], means["generalist"]["coverage"]) == (4.5, 2.5)
    assert set(trial["specialists"]) == {
        each["name"] for each in trial["simulated"]["scene"]["specialists"] if each["delivered"] or each["failed"]
    }
    page = Page(Path("out/report.html").read_text())
    assert page.shows_as_text() and "Simulated" in page.text and "Live" in page.text
    assert_no_key(capsys)


def test_new_tasks_and_specialists_are_used_and_saved():
    run(sound, "new_tasks=1", "new_specialists=2")
    assert [trial["task"] for trial in record()["trials"]] == Path("out/tasks.txt").read_text().splitlines()
    assert [failure["kind"] for failure in record()["failures"]] == ["a name that is taken"]
    assert Delegation("easy", 1, {"catalogue": "out/catalogue.yaml"}).bank.specialists[-1] == "ml"
    assert record()["trials"][0]["simulated"]["scene"]["specialists"][-1]["name"] == "ml"


FAULTS = {
    "time-out": lambda: time.sleep(1.5) or said("late"),
    "rate limit": lambda: (429, {"error": {"message": "slow down"}}),
    "HTTP status 401": lambda: (401, {"error": {"message": f"{KEY} is wrong"}}),
    "not a chat completion": lambda: (200, b"<html>"),
    "empty reply": lambda: said(None),
    "bad JSON": lambda: said(marks(4, 4)[:-5]),
    "cut off": lambda: (200, {"choices": [{"message": {"content": marks(4, 4)[:-5]}, "finish_reason": "length"}]}),
    "refusal": lambda: (200, {"choices": [{"message": {"content": None, "refusal": "I will not."}}]}),
    "JSON of the wrong form": lambda: said(marks(4, 9)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_order_is_recorded_and_gives_no_marks(fault, capsys):
    def reply(role, request):
        return FAULTS[fault]() if '"first": "plain' in request and "doomed" in request else sound(role, request)

    run(reply, "task=doomed", "task=fine")
    assert [(failure["task"], failure["kind"]) for failure in record()["failures"]] == [("doomed", fault)]
    assert [bool(trial["marks"]) for trial in record()["trials"]] == [False, True]
    assert record()["means"]["routed"]["coverage"] == 4.5
    assert_no_key(capsys)


def test_a_specialists_failure_leaves_nothing_to_judge():
    with pytest.raises(SystemExit, match="No task was judged"):
        run(lambda role, request: FAULTS["rate limit"]() if "Your field" in role else sound(role, request), "task=a")
    assert record()["means"] == {} and record()["trials"][0]["answers"]["routed"] is None
    assert "no marks to draw" in Page(Path("out/report.html").read_text()).text


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("task= ", "1 to 2,000"),
        ("seed=1", "new_tasks"),
        (f"live.key_variable={KEY}", "key_variable"),
        ("x=1", "key 'x'"),
    ],
)
def test_a_mistake_is_refused_before_any_call(word, cause):
    message = refusal(lambda word: run(None, word), word)
    assert cause in message and KEY not in message
    assert not Path("out").exists()
