"""The web app. It plays episodes in its own process, and leaves all else to the commands."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import gradio as gr

from opsarena.apps.web.jobs import Jobs
from opsarena.apps.web.offers import Offer
from opsarena.apps.web.play_tab import PlayTab
from opsarena.apps.web.work_tab import WorkTab


def create_app(offers: Mapping[str, Offer], models: Sequence[str], jobs: Jobs, live: Sequence[str]) -> gr.Blocks:
    """`live` holds the words for `opsarena-live` that name an endpoint, if there is one. Visitors cannot set them."""
    with gr.Blocks(title="opsarena", analytics_enabled=False) as app:
        with gr.Tab("Play"):
            if any(offer.takes_text for offer in offers.values()):
                gr.Markdown("A text task cannot be played here. Train on it, and its report shows the conversations.")
            PlayTab(app, {name: offer for name, offer in offers.items() if not offer.takes_text}, jobs.root)
        with gr.Tab("Train and evaluate"):
            WorkTab(app, offers, models, jobs, live)
    return app


def launch(app: gr.Blocks, host: str, port: int, block: bool = True) -> None:
    style = Path(__file__).parents[2] / "report" / "templates" / "style.css"
    app.launch(
        server_name=host,
        server_port=port,
        share=False,
        ssr_mode=False,
        prevent_thread_lock=not block,
        quiet=True,
        footer_links=[],
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
        css=style.read_text(encoding="utf-8"),
    )
