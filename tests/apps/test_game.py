import json
from pathlib import Path

import pytest

from opsarena.apps.web import create_app
from opsarena.apps.web.game import Game
from opsarena.apps.web.jobs import Jobs
from opsarena.apps.web.work_tab import _numbers
from opsarena.cli.app import offers
from opsarena.cli.composing import choices_of, composed
from opsarena.cli.options import environment
from opsarena.env_kinds import parse_env
from opsarena.errors import UsageError
from opsarena.parts import as_data
from opsarena.simulators.registry import SIMULATORS, simulator_class
from support.markup import Page
from support.runs import toy, train
from support.scoreboard import write_sums


@pytest.mark.parametrize("name", SIMULATORS)
def test_every_choice_on_offer_is_legal(name):
    game = Game(parse_env({"name": name, "task": list(simulator_class(name).tasks)[-1]}), "heuristic", seed=3)
    while not game.over:
        turn = len(game.recorder.frames)
        game.play_by_hand({blank[:2]: blank.choices[-turn % len(blank.choices)][1] for blank in game.blanks()})
    assert not any(move["illegal"] for frame in game.recorder.frames for move in frame["moves"])
    assert "The episode is over, with a score of" in Page(game.html()).text
    with pytest.raises(UsageError, match="Reset"):
        game.play_policy()


def test_a_policys_memory_keeps_up_with_steps_played_by_hand():
    train(f"{toy('Recall')} model=lstm total_steps=1 algo.envs=2 eval.episodes=0")
    alone, helped = (Game(parse_env({"name": "gym", "id": "support.toys:Recall"}), Path("run/policy"), 1) for _ in "ab")
    for _ in range(4):
        alone.play_policy()
        helped.play_by_hand({})
    with pytest.raises(UsageError, match="not a legal choice"):
        helped.play_by_hand({(0, 0): 2})
    for game in (alone, helped):
        game.play_policy()
    assert alone.recorder.frames[-1] == helped.recorder.frames[-1]


def test_only_numbers_reach_a_command_line():
    assert _numbers({"total_steps": "1e4", "seed": " ", "algo.learning_rate": "3e-4"}) == [
        "total_steps=10000",
        "algo.learning_rate=0.0003",
    ]
    with pytest.raises(UsageError, match="Seed"):
        _numbers({"seed": "${oc.env:HOME}"})


def test_a_text_task_is_offered_for_training_with_its_own_runs_and_not_for_play():
    for name in ("sums", "others"):
        Path(name, "policy").mkdir(parents=True)
        env = as_data(environment(write_sums(f"{name}.jsonl").split()))
        Path(name, "config.yaml").write_text(json.dumps({"format": 1, "env": env}))
    offered = offers(write_sums().split())
    app = create_app(offered, choices_of("model"), Jobs(Path.cwd()), live=[])
    menus = {
        block.label: [name for name, _ in block.choices] for block in app.blocks.values() if hasattr(block, "choices")
    }
    assert menus["Environment"] == list(SIMULATORS) and menus["Environment to work on"] == ["prompts", *SIMULATORS]
    [choose] = [event.fn for event in app.fns.values() if event.fn and event.fn.__qualname__ == "WorkTab.choose"]
    _, runs, _, _, algo, [model] = choose("prompts")
    assert runs["choices"] == ["sums"]
    assert composed([f"algo={algo}", f"model={model}"])["model"]["kind"] == "language"
