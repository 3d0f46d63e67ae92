"""In headless Chromium, which must be on PATH. With SCREENSHOTS=FOLDER, they leave pictures there."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from opsarena.simulators.registry import SIMULATORS, simulator_class
from support.markup import HOSTILE
from support.models import save_tiny_encoder
from support.runs import run_id_of, toy, train
from support.servers import free_port, is_listening, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.images]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens an address as a new visitor, who can reach nothing but that server or file."""
    contexts = []

    def visit(url):
        contexts.append(context := browser.new_context(viewport={"width": 1240, "height": 900}))
        context.set_default_timeout(120_000)
        home = "/".join(url.split("/")[:3])
        context.route(lambda address: not address.startswith((home, "blob:")), lambda route: route.abort())
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


@contextmanager
def running(*words):
    """A Python module that serves on the port that takes the place of `{}`."""
    port = free_port()
    process = subprocess.Popen([sys.executable, "-m", *(word.format(port) for word in words)], start_new_session=True)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port))
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_the_slider_moves(report):
    frames = json.loads(Path("run/replay.json").read_text())["players"]["trained"]["frames"]
    expect(report.locator("[data-chart] .main-svg").first).to_be_visible()
    expect(report.locator("[data-player=trained]")).to_contain_text("The opening position")
    for step in (2, len(frames) - 1):
        report.locator("#step").fill(str(step))
        expect(report.locator("[data-player=trained] .total")).to_have_text(f"{frames[step]['total']:.2f}")
        expect(report.locator("[data-player=trained] .move b")).to_have_text(frames[step]["moves"][0]["action"])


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


def choose(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_the_app_plays_each_simulator_and_keeps_its_visitors_apart(visit):
    with running("opsarena.cli.app", "port={}") as url:
        page, bystander = visit(url), visit(url)
        expect(bystander.get_by_label("Policy", exact=True)).to_have_value("heuristic")
        press(bystander, "Reset")
        press(bystander, "Policy: one step")
        expect(bystander.locator("#game")).to_contain_text("Step 1,")
        for name in SIMULATORS:
            choose(page, "Environment", name)
            expect(page.get_by_label("Task", exact=True).first).to_have_value(first_task(name))
            press(page, "Reset")
            expect(page.locator("#game")).to_contain_text("The opening position")
            page.locator(".blank input").first.click()
            page.get_by_role("option").nth(1).click()
            press(page, "Play my choice")
            expect(page.locator("#game")).to_contain_text("Step 1,")
            photograph(page, f"app_{name}")
            press(page, "Policy: to the end")
            expect(page.locator("#ending")).to_contain_text("with a score of")
        press(bystander, "Policy: one step")
        expect(bystander.locator("#game")).to_contain_text("Step 2, operator")


def first_task(name):
    return next(iter(simulator_class(name).tasks))


def test_a_typed_task_is_played_and_stays_text(visit, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save_tiny_encoder("encoder")
    with running("opsarena.cli.app", "port={}", "env=delegation", "env.scenario.encoder=encoder") as url:
        page = visit(url)
        page.get_by_label("Your own task").fill(HOSTILE)
        press(page, "Reset")
        expect(page.locator("#game .text")).to_have_text(HOSTILE)
        assert page.locator("#game img").count() == 0 and page.evaluate("window.hacked") is None


def test_the_app_compares_models_evaluates_them_and_stops_a_run(visit):
    with running("opsarena.cli.app", "port={}") as url:
        page = visit(url)
        page.get_by_role("tab", name="Train and evaluate").click()
        command, report = page.locator("#command textarea, #command input"), page.frame_locator("#report iframe")
        page.get_by_label("Test episodes").fill("20")
        page.get_by_label("Steps").fill("100000000")
        press(page, "Train")
        expect(page.locator("#curve .main-svg").first).to_be_visible()
        wait_until(lambda: list(Path("runs").glob("*/checkpoints/last.ckpt")))
        press(page, "Stop")
        expect(page.locator("#output")).to_contain_text("Stopped and saved")
        expect(command).to_have_value(re.compile("stopped: "))

        page.get_by_label("Steps").fill("30000")
        choose(page, "Models to compare", "set")
        page.keyboard.press("Escape")
        press(page, "Train")
        expect(report.locator("table")).to_contain_text("model.kind=set")
        assert command.input_value().startswith("finished: opsarena-train -m env=cloud env.task=easy algo=ppo")
        photograph(page, "app_train")

        page.get_by_label("Finished runs").click()
        page.get_by_role("option").first.click()
        page.keyboard.press("Escape")
        press(page, "Evaluate the runs")
        expect(report.locator("#verdict")).to_contain_text("The trained policy is")
