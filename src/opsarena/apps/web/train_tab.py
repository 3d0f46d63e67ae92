"""The tab that starts training, or a test of finished runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gradio as gr

from opsarena.apps.web import commands
from opsarena.apps.web.commands import KNOBS, LANGUAGE_PRESET, quoted
from opsarena.apps.web.jobs import Jobs
from opsarena.apps.web.offers import Offer
from opsarena.apps.web.uploads import REWARDS, UPLOADS
from opsarena.apps.web.widgets import WIDE, shown_errors

ALGORITHMS = {
    "ppo": "the usual choice for a network",
    "grpo": "the usual choice for a language model",
    "ppo_lag": "PPO that keeps to limits on costs",
    "reinforce": "the plain policy gradient",
    "sft": "a language model imitates a teacher",
    "distil": "a student plays, and learns what the heuristic would do",
    "sb3_maskable": "Stable-Baselines3's PPO, for mlp",
    "sb3_recurrent": "Stable-Baselines3's PPO, for lstm",
    "sb3_qrdqn": "Stable-Baselines3's QR-DQN, for wide_mlp on cloud or gov",
}
FOR_TEXT, FOR_ARRAYS = ("grpo", [LANGUAGE_PRESET]), ("ppo", ["mlp"])
ABOUT = (
    "Train a policy on a simulator, or on prompts, CPU history or a case log that you upload. It is then compared with "
    "baselines, on test episodes that it has not seen. Several models or seeds make a sweep, with a leaderboard."
)
MORE_SETTINGS = (
    "A line of KEY=VALUE for each. Any simulator: env.scenario.NAME. Traces and case logs: env.columns.NAME, "
    "env.day_first, env.time_zone, env.full_cpu. Prompts: env.prompt_column, env.answer_column, env.system_prompt, "
    "env.reply.regex, env.expect.regex. Also model.max_new_tokens, algo.group_size, eval.validation_episodes and "
    "max_minutes."
)


class TrainTab:
    def __init__(
        self, tab: gr.Tab, offers: Mapping[str, Offer], models: Sequence[str], jobs: Jobs, watch: Callable[[Any], None]
    ) -> None:
        """`watch` is given each event that starts a command."""
        self.offers, self.models, self.jobs = offers, models, jobs
        names = [(offer.label, name) for name, offer in offers.items()]
        names += [(f"{upload.label} (upload)", name) for name, upload in UPLOADS.items()]
        first = next(iter(offers.values()))
        usual_algorithm, usual_models = FOR_TEXT if first.takes_text else FOR_ARRAYS
        gr.Markdown(ABOUT)
        with gr.Row():
            env = gr.Dropdown(names, label="Train on", **WIDE)
            task = first.task_choices()
        about = gr.Markdown(visible=False)
        files = gr.File(label="Your data", file_count="multiple", visible=False, height=150, elem_id="upload")
        reward = gr.Dropdown(_described(REWARDS), label="A reply earns 1 if", visible=False)
        with gr.Row():
            algo = gr.Dropdown(_described(ALGORITHMS), value=usual_algorithm, label="Algorithm", min_width=280)
            chosen = gr.Dropdown(
                list(models),
                value=usual_models,
                multiselect=True,
                allow_custom_value=True,
                label="Models",
                info="mlp, lstm and set are networks; the rest are language models. Or type a Hub id or a folder.",
                min_width=280,
            )
        with gr.Row():
            seeds = gr.Textbox("0", label="Seeds", info="Several, such as 0, 1, 2, make a sweep.")
            steps = _knob("total_steps", "How long to train: decisions, or replies.")
            episodes = _knob("eval.episodes", "More give narrower intervals.")
        with gr.Accordion("Tuning and more settings", open=False):
            with gr.Row():
                knobs = [steps, episodes, *map(_knob, list(KNOBS)[2:])]
            more = gr.Textbox(label="More settings", info=MORE_SETTINGS, lines=3, placeholder="env.scenario.steps=20")
        train = gr.Button("Train", variant="primary")
        with gr.Accordion("Test without training", open=False) as testing:
            runs = gr.Dropdown(
                multiselect=True,
                label="Finished runs",
                info="They play the same test episodes of the task above. With none chosen, the baselines play alone.",
            )
            evaluate = gr.Button("Test")

        env.change(self.choose, env, [task, about, files, reward, algo, chosen, testing, runs], show_progress="hidden")
        tab.select(lambda name: gr.update(choices=self.runs(name)), env, runs, show_progress="hidden")
        watch(train.click(self.train, [env, task, files, reward, algo, chosen, seeds, more, *knobs]))
        watch(evaluate.click(self.evaluate, [env, task, runs, episodes, more]))

    def runs(self, name: str) -> list[tuple[str, str]]:
        offer = self.offers.get(name)
        return [(run.label, run.name) for run in self.jobs.runs() if offer and run.has_policy and offer.suits(run)]

    def choose(self, name: str) -> tuple[Any, ...]:
        offer, upload = self.offers.get(name), UPLOADS.get(name)
        prompts = bool(upload and upload.env == "prompts")
        return (
            offer.task_choices() if offer else gr.update(visible=False),
            gr.update(value=upload and upload.about, visible=bool(upload)),
            gr.update(value=None, visible=bool(upload)),
            gr.update(visible=prompts),
            *(FOR_TEXT if prompts or (offer and offer.takes_text) else FOR_ARRAYS),
            gr.update(visible=bool(offer)),
            gr.update(choices=self.runs(name), value=[]),
        )

    def train(
        self,
        name: str,
        task: str,
        files: list[str] | None,
        reward: str,
        algo: str,
        models: list[str],
        seed_text: str,
        more: str | None,
        *knobs: str,
    ) -> None:
        with shown_errors():
            seeds = commands.seeds(seed_text)
            words = [f"algo={algo}", *commands.models(models, self.models), f"seed={','.join(seeds)}"]
            words += commands.numbers(dict(zip(KNOBS, knobs, strict=True))) + commands.typed_settings(more or "")
            if upload := UPLOADS.get(name):
                env = upload.words(files or [], self.jobs.root) + [f"env.rewards=[{reward}]"] * (
                    upload.env == "prompts"
                )
            else:
                env = list(self.offers[name].on(task).words)
            sweeps = len(models) > 1 or len(seeds) > 1
            label = upload.env if upload else self.offers[name].settings.name
            folder = self.jobs.new_folder(f"{label}-{'sweep' if sweeps else algo}")
            self.jobs.start("train", [*["-m"] * sweeps, *env, *words, f"run_dir={quoted(folder)}"], folder)

    def evaluate(self, name: str, task: str, runs: list[str] | None, episodes: str, more: str | None) -> None:
        with shown_errors():
            paths = ",".join(quoted(self.jobs.run(run).folder.path) for run in runs or [])
            offer = self.offers[name].on(task)
            words = [*offer.words, *commands.numbers({"eval.episodes": episodes}), *commands.typed_settings(more or "")]
            folder = self.jobs.new_folder(f"{offer.settings.name}-evaluate")
            self.jobs.start("evaluate", [f"run=[{paths}]", *words, f"run_dir={quoted(folder)}"], folder)


def _described(choices: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(f"{name}: {description}", name) for name, description in choices.items()]


def _knob(key: str, info: str | None = None) -> gr.Textbox:
    return gr.Textbox(label=KNOBS[key], info=info, placeholder="the tuned default")
