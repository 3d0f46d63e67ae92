import numpy as np

from opsarena.evaluation.results import compare
from opsarena.evaluation.transcripts import Transcripts
from opsarena.report.card import model_card
from opsarena.report.conversations import MOST_CHARACTERS, side_by_side
from opsarena.report.table import text_columns
from support.scoreboard import Echo, saying


def test_the_first_episodes_stand_side_by_side_whoever_did_better():
    env, seeds = Echo(4), np.arange(30, 42)
    transcripts = Transcripts(env)
    transcripts.play("trained", env, saying(lambda seed: seed if seed > "37" else "worse"), seeds)
    transcripts.play("trained", env, saying(lambda seed: "sampled"), seeds, samples=2)
    transcripts.play("untrained", env, saying(lambda seed: "a" * 3 * MOST_CHARACTERS + "end"), seeds)
    transcripts.play("constant", env, saying(str), seeds)
    problems = side_by_side(transcripts.rows, ["untrained", "trained"])
    assert [problem.opening for problem in problems] == [[("user", str(seed))] for seed in seeds[:8]]
    before, after = problems[1].sides
    assert after.messages == [("assistant", "worse"), ("user", "again"), ("assistant", "worse")]
    assert before.messages[0][1].endswith("end") and len(before.messages[0][1]) < MOST_CHARACTERS + 40


def test_tables_give_each_players_reply_length_and_keep_its_name_as_text():
    env, name = Echo(2), "a|[b](c)"
    players = {"trained": saying(lambda seed: "four"), name: saying(lambda seed: "so", "length")}
    played = {name: Transcripts(env).play(name, env, player, np.arange(3)) for name, player in players.items()}
    result = {"env": "e", "episodes": 3, "env_steps": 1, "mode": "greedy"} | compare(played)
    assert text_columns(result) == {
        "reply characters": {"trained": "4", name: "2"},
        "cut off": {"trained": "0.0%", name: "100.0%"},
    }
    [row] = [line for line in model_card("a/b", "", None, result, True).splitlines() if "100.0%" in line]
    assert row.startswith(r"| a\|\[b\]\(c\) |")
