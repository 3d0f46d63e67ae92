import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import photograph, running
from support.markup import HOSTILE
from support.runs import run_id_of, toy, train

pytestmark = [pytest.mark.slow, pytest.mark.images]


def assert_the_slider_moves(report):
    frames = json.loads(Path("run/replay.json").read_text())["players"]["trained"]["frames"]
    expect(report.locator("[data-chart] .main-svg").first).to_be_visible()
    expect(report.locator("[data-player=trained]")).to_contain_text("The opening position")
    for step in (2, len(frames) - 1):
        report.locator("#step").fill(str(step))
        expect(report.locator("[data-player=trained] .total")).to_have_text(f"{frames[step]['total']:.2f}")
        expect(report.locator("[data-player=trained] .move b")).to_have_text(frames[step]["moves"][0]["said"])


def test_a_report_works_offline_and_inside_the_mlflow_ui(visit, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    train("env=gov total_steps=4000 algo.envs=8 logger=mlflow")
    page = visit(Path("run/report.html").absolute().as_uri())
    assert_the_slider_moves(page)
    photograph(page, "report")
    with running("mlflow", "ui", "--backend-store-uri", "sqlite:///mlflow.db", "--workers", "1", "--port", "{}") as url:
        page = visit(f"{url}/#/experiments/1/runs/{run_id_of('run')}/artifacts/report.html")
        assert_the_slider_moves(page.frame_locator("iframe"))
        photograph(page, "mlflow")


def test_markup_stays_text_in_a_reports_tables_charts_and_replay(visit, tiny_model):
    Path("view.yaml").write_text(json.dumps({"actions": [HOSTILE, f"{HOSTILE}!"]}))
    model = f"model=gpt2 model.name={tiny_model()} env.text_file=view.yaml"
    train(f"{toy('Heckler')} {model} total_steps=1 eval.episodes=2 eval.every=0")
    page = visit(Path("run/report.html").absolute().as_uri())
    page.locator("#step").fill("1")
    for place in (".prompt", ".reply", "th", ".legendtext"):
        expect(page.locator(place, has_text=HOSTILE).first).to_be_visible()
    assert page.locator("img, a").count() == 0 and page.evaluate("window.hacked") is None
