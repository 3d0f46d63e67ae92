"""The tab in which a visitor plays. Their game is in their own session's state."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gradio as gr

from opsarena.apps.web.game import Game
from opsarena.apps.web.offers import Offer, shown_errors
from opsarena.envs.baselines import baselines_of
from opsarena.errors import UsageError
from opsarena.folder import RunFolder

RUN = "run: "
MOST_BLANKS = 12
SECONDS_BETWEEN_PICTURES = 0.2


class PlayTab:
    def __init__(self, app: gr.Blocks, offers: Mapping[str, Offer], root: Path) -> None:
        self.offers, self.root = offers, root
        game = gr.State(None, delete_callback=lambda game: game and game.close())
        with gr.Row():
            env = gr.Dropdown(list(offers), label="Environment")
            task = next(iter(offers.values())).task_choices()
            policy = gr.Dropdown(label="Policy")
            seed = gr.Number(0, label="Seed", precision=0, minimum=0, maximum=2**31 - 1)
        text = gr.Textbox(label="Your own task", placeholder="Leave it empty to draw one from the bank", visible=False)
        with gr.Row():
            reset = gr.Button("Reset", variant="primary")
            by_hand, one, rest = map(gr.Button, ("Play my choice", "Policy: one step", "Policy: to the end"))
        with gr.Row():
            blanks = [gr.Dropdown(visible=False, interactive=True, elem_classes="blank") for _ in range(MOST_BLANKS)]
        shown = [gr.HTML(elem_id="game"), *blanks]

        gr.on([app.load, env.change], self.choose, env, [task, policy, text])
        policy.focus(lambda name: gr.update(choices=self.policies(name)), env, policy, show_progress="hidden")
        playing: dict[str, Any] = {"concurrency_id": "play", "show_progress": "hidden"}  # one step at a time
        to_the_end = rest.click(self.play_out, game, shown, **playing)
        reset.click(self.reset, [game, env, task, policy, seed, text], [game, *shown], cancels=to_the_end, **playing)
        one.click(self.play_one, game, shown, **playing)
        by_hand.click(self.play_by_hand, [game, *blanks], shown, **playing)

    def policies(self, name: str) -> list[str]:
        with shown_errors(), closing(self.offers[name].settings.make_arrays(1)) as env:
            return [*reversed(baselines_of(env)), *(RUN + run for run in self.offers[name].runs(self.root))]

    def choose(self, name: str) -> tuple[Any, ...]:
        offer, policies = self.offers[name], self.policies(name)
        takes_text = offer.settings.name == "delegation"
        return offer.task_choices(), gr.update(choices=policies, value=policies[0]), gr.update(visible=takes_text)

    def reset(self, old: Game | None, name: str, task: str, policy: str, seed: int | None, text: str) -> list[Any]:
        player = RunFolder(self.root / policy.removeprefix(RUN)).final if policy.startswith(RUN) else policy
        with shown_errors():
            game = Game(self.offers[name].on(task).settings, player, seed or 0, text or "")
        if old:
            old.close()
        return [game, *_shown(game)]

    def play_one(self, game: Game | None) -> list[Any]:
        with shown_errors():
            (game := _begun(game)).play_policy()
        return _shown(game)

    def play_out(self, game: Game | None) -> Iterator[list[Any]]:
        with shown_errors():
            game = _begun(game)
            while not game.over:
                until = time.monotonic() + SECONDS_BETWEEN_PICTURES
                while not game.over and time.monotonic() < until:
                    game.play_policy()
                yield _shown(game)

    def play_by_hand(self, game: Game | None, *values: Any) -> list[Any]:
        with shown_errors():
            if len(blanks := (game := _begun(game)).blanks()) > MOST_BLANKS:
                raise UsageError(f"This action has over {MOST_BLANKS} fields, so only a policy can play it here.")
            game.play_by_hand({(blank.agent, blank.field): value for blank, value in zip(blanks, values, strict=False)})
        return _shown(game)


def _begun(game: Game | None) -> Game:
    if game is None:
        raise UsageError("Press Reset to begin an episode.")
    return game


def _shown(game: Game) -> list[Any]:
    blanks = [
        gr.update(label=blank.label, choices=blank.choices, value=blank.choices[0][1], visible=True)
        for blank in game.blanks()[:MOST_BLANKS]
    ]
    return [
        game.html(),
        *blanks,
        *(gr.update(choices=[], value=None, visible=False) for _ in range(MOST_BLANKS - len(blanks))),
    ]
