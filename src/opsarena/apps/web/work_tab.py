"""The tab that starts, watches and stops the commands."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import gradio as gr
from plotly.graph_objects import Figure

from opsarena.apps.web.jobs import Jobs
from opsarena.apps.web.offers import Offer, shown_errors
from opsarena.errors import UsageError
from opsarena.training.config import ALGORITHMS

# Each key's label. One that is left empty keeps its default.
KNOBS = {
    "total_steps": "Steps",
    "algo.learning_rate": "Learning rate",
    "algo.entropy_bonus": "Entropy bonus",
    "algo.envs": "Environments",
    "seed": "Seed",
    "eval.episodes": "Test episodes",
}
SECONDS_BETWEEN_LOOKS = 2.0
TEXT_ALGORITHM, TEXT_MODEL = "grpo", "smollm2_135m"  # chosen along with a text task, which a network cannot learn


class WorkTab:
    def __init__(
        self, app: gr.Blocks, offers: Mapping[str, Offer], models: Sequence[str], jobs: Jobs, live: Sequence[str]
    ) -> None:
        self.offers, self.jobs, self.live = offers, jobs, live
        with gr.Row():
            env = gr.Dropdown(list(offers), label="Environment to work on")
            task = next(iter(offers.values())).task_choices()
            algo = gr.Dropdown(list(ALGORITHMS), label="Algorithm")
            chosen = gr.Dropdown(list(models), value=["mlp"], multiselect=True, label="Models to compare")
        with gr.Row():
            knobs = [gr.Textbox(label=label, placeholder="default", min_width=120) for label in KNOBS.values()]
        with gr.Row():
            runs = gr.Dropdown(multiselect=True, label="Finished runs", interactive=True)
            text = gr.Textbox(label="Task for live specialists", visible=False)
        with gr.Row():
            train, evaluate = gr.Button("Train", variant="primary"), gr.Button("Evaluate the runs")
            ask, stop = gr.Button("Ask live specialists", visible=False), gr.Button("Stop", variant="stop")
        status = gr.Textbox(label="Command", interactive=False, elem_id="command")
        curve = gr.Plot(label="Validation", elem_id="curve")
        output = gr.Code(label="Output", interactive=False, max_lines=20, show_line_numbers=False, elem_id="output")
        report, seen = gr.HTML(elem_id="report"), gr.State(None)

        gr.on([app.load, env.change], self.choose, env, [task, runs, text, ask, algo, chosen])
        runs.focus(lambda name: gr.update(choices=offers[name].runs(jobs.root)), env, runs, show_progress="hidden")
        train.click(self.train, [env, task, algo, chosen, *knobs])
        evaluate.click(self.evaluate, [env, task, runs, knobs[-1]])
        ask.click(self.ask, [env, task, runs, text])
        stop.click(jobs.stop)
        looked = [seen, status, curve, output, report]
        gr.Timer(SECONDS_BETWEEN_LOOKS).tick(self.look, seen, looked, show_progress="hidden")

    def choose(self, name: str) -> tuple[Any, ...]:
        offer = self.offers[name]
        live = bool(self.live) and offer.settings.name == "delegation"
        runs = gr.update(choices=offer.runs(self.jobs.root), value=[])
        learner = (TEXT_ALGORITHM, [TEXT_MODEL]) if offer.takes_text else (gr.skip(), gr.skip())
        return offer.task_choices(), runs, gr.update(visible=live), gr.update(visible=live), *learner

    def train(self, name: str, task: str, algo: str, models: list[str], *values: str) -> None:
        with shown_errors():
            if not models:
                raise UsageError("Choose a model.")
            words = [*self.offers[name].on(task).words, f"algo={algo}", f"model={','.join(models)}"]
            self.jobs.start(
                "train", ["-m"] * (len(models) > 1) + words + _numbers(dict(zip(KNOBS, values, strict=True)))
            )

    def evaluate(self, name: str, task: str, runs: list[str] | None, episodes: str) -> None:
        """With no run chosen, the baselines alone."""
        paths = ",".join("'{}'".format(str(self.jobs.root / run).replace("'", r"\'")) for run in runs or [])
        with shown_errors():
            words = [f"run=[{paths}]", *self.offers[name].on(task).words, *_numbers({"eval.episodes": episodes})]
            self.jobs.start("evaluate", words)

    def ask(self, name: str, task: str, runs: list[str] | None, text: str) -> None:
        with shown_errors():
            if not self.live or len(runs or []) > 1:
                raise UsageError("Start the app with live.url and live.model, and choose one run at most.")
            env = [word for word in self.offers[name].on(task).words if word.lstrip("+").startswith("env.")]
            router = [f"run={self.jobs.root / run}" for run in runs or []]
            self.jobs.start("live", [*self.live, *env, *router, f"task={text}"])

    def look(self, seen: Any) -> Any:
        """`seen` tells what this visitor was last shown, so that nothing is sent twice."""
        if not (job := self.jobs.latest):
            return gr.skip()
        status, output, chart = job.status, job.output(), job.chart()
        if seen == (now := (job.command_line, status, output, chart)):
            return gr.skip()
        report = ""
        if status != "running" and job.folder.report.exists():
            page = escape(job.folder.report.read_text(encoding="utf-8"))
            report = (
                f'<iframe title="report" sandbox="allow-scripts" width="100%" height="900" srcdoc="{page}"></iframe>'
            )
        figure = chart and Figure(chart).update_layout(template="plotly_white")
        return now, f"{status}: {job.command_line}", gr.update(value=figure, visible=bool(chart)), output, report


def _numbers(values: Mapping[str, str | None]) -> list[str]:
    """Only numbers reach a command line: Hydra would evaluate other text."""
    words = []
    for key, text in values.items():
        if text := (text or "").strip():
            try:
                number = float(text)
            except ValueError:
                raise UsageError(f"{KNOBS[key]}: '{text}' is not a number.") from None
            words.append(f"{key}={int(number) if number.is_integer() else number}")
    return words
