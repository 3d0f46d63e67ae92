"""A training run from start to finish."""

import gc
import logging
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from opsarena.algos.learner import Learner
from opsarena.algos.progress import Progress
from opsarena.algos.settings import SB3Settings
from opsarena.envs.seeds import VALIDATION
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.errors import UsageError
from opsarena.evaluation.evaluator import Evaluator
from opsarena.folder import RunFolder, require_unused
from opsarena.policies.base import Policy
from opsarena.policies.store import read_policy, save_policy
from opsarena.report.pages import write_run_report
from opsarena.tracking.history import read_series
from opsarena.training import assembly
from opsarena.training.compatibility import require_compatible
from opsarena.training.config import RunConfig, write_config
from opsarena.training.devices import device_of, use_threads
from opsarena.training.fit import fit
from opsarena.training.launch import leads
from opsarena.training.monitor import Monitor
from opsarena.training.publishing import Publisher
from opsarena.training.testing import Comparison, run_label, run_test, show
from opsarena.training.tracking import Tracker, require_logger, tracking

log = logging.getLogger(__name__)


def train(config: RunConfig, folder: RunFolder | None = None, sweep: RunFolder | None = None) -> None:
    """Train, test and report: in a new folder, or going on with whatever `folder` holds."""
    config = assembly.self_contained(config, new=folder is None or not folder.config.exists())
    if not leads(config.trainer):
        join(replace(config, run_dir=str(folder.path)) if folder else config)
        return
    use_threads(config.trainer)
    require_logger(config.logger)
    with ExitStack() as stack:
        folder, tracker, publisher = _learn(config, folder, sweep, stack)
        gc.collect()  # the trainer's cycles would keep its model in memory beside those under test
        result = None
        if config.eval.episodes:
            comparison = Comparison(config.env, config.eval, config.algo.cost_limits, runs=[folder])
            result = run_test(comparison, folder, tracker, device_of(config.trainer))
        else:
            write_run_report(folder.report, run_label(config), None, read_series(folder.metrics), None)
            tracker.upload(folder.report)
        if publisher:
            publisher.push_run(folder, result)
    show(result, folder, tracker)


def join(config: RunConfig) -> None:
    """Take part in a run as one of its further ranks."""
    if config.run_dir is None:
        raise UsageError("Ranks that start apart need run_dir=FOLDER, in a place that they all can read.")
    use_threads(config.trainer)
    folder, device = RunFolder(Path(config.run_dir).expanduser().absolute()), device_of(config.trainer)
    with closing(assembly.training_env(config)) as env:
        if folder.checkpoint.exists():
            policy = read_policy(folder.first, device)
        else:
            policy = assembly.initial_policy(config, env, device)
            if config.init_from:
                policy.load_weights(assembly.warm_weights(policy, env, config.init_from))
        fit(assembly.new_algorithm(config, policy, env, assembly.new_progress(config, env)), config, monitor=None)


def _learn(
    config: RunConfig, folder: RunFolder | None, sweep: RunFolder | None, outer: ExitStack
) -> tuple[RunFolder, Tracker, Publisher | None]:
    """Everything that can be refused is built before the folder is. What is returned stays open in `outer`."""
    if folder is None:
        require_unused(config.run_dir)
    else:
        _hold(folder, outer)
    device, evaluation = device_of(config.trainer), config.eval
    with ExitStack() as stack:
        env = stack.enter_context(closing(assembly.training_env(config)))
        require_compatible(config, env)
        progress, evaluator = assembly.new_progress(config, env), None
        if evaluation.episodes:
            evaluator = Evaluator(config.env, evaluation, VALIDATION, evaluation.validation_episodes, device)
            stack.enter_context(closing(evaluator))
        publisher = outer.enter_context(closing(Publisher(config))) if config.hub.repo else None
        if folder and (folder.checkpoint.exists() or folder.final.exists()):
            policy = read_policy(folder.first, device)
            learner = _learner(config, policy, env, progress) if folder.checkpoint.exists() else None
        else:
            folder, policy, learner = _begin(config, folder, env, progress, outer)

        config = replace(config, run_dir=str(folder.path))
        write_config(config, folder.config)
        tracker = outer.enter_context(tracking(config.logger, folder, asdict(config), sweep))
        tracker.upload(folder.config)
        if folder.checkpoint.exists() or not folder.final.exists():
            evaluator = evaluator if evaluation.every != 0 else None
            pushing = publisher if config.hub.checkpoints else None
            monitor = Monitor(folder, tracker, evaluator, env, policy, progress, pushing)
            stack.enter_context(closing(monitor))
            _run_trainer(config, env, learner, monitor)
            monitor.finish(run_label(config))
        tracker.upload(folder.final, folder.best, folder.untrained, folder.warm_start, folder.curve, folder.metrics)
    return folder, tracker, publisher


def _begin(
    config: RunConfig, folder: RunFolder | None, env: AnyBatch, progress: Progress, outer: ExitStack
) -> tuple[RunFolder, Policy, Learner | None]:
    """The folder, with the first policy saved in it; that policy; and what is to train it."""
    policy = assembly.initial_policy(config, env, device_of(config.trainer))
    warm = assembly.warm_weights(policy, env, config.init_from) if config.init_from else None
    assembly.require_room(policy, env)
    learner = _learner(config, policy, env, progress)
    notes = {**progress.counters(), "heuristic_used_as": assembly.heuristic_uses(config)}
    if folder is None:
        folder = RunFolder.create(config.run_dir, f"{config.env.name}-{config.algo.name}")
        _hold(folder, outer)
    elif folder.config.exists():
        log.warning("%s has no checkpoint, so it starts again from the beginning.", folder.path)
    write_config(replace(config, run_dir=str(folder.path)), folder.config)
    save_policy(policy, folder.untrained, **notes)
    if warm:
        policy.load_weights(warm)
        save_policy(policy, folder.warm_start, **notes)
    return folder, policy, learner


def _learner(config: RunConfig, policy: Policy, env: AnyBatch, progress: Progress) -> Learner | None:
    """None for Stable-Baselines3, which has a loop of its own."""
    return None if isinstance(config.algo, SB3Settings) else assembly.new_algorithm(config, policy, env, progress)


def _run_trainer(config: RunConfig, env: AnyBatch, learner: Learner | None, monitor: Monitor) -> None:
    if learner is not None:
        fit(learner, config, monitor)
        return
    from opsarena.algos.sb3 import train_with_sb3  # only this path needs Stable-Baselines3

    assert not isinstance(env, TextBatch)
    train_with_sb3(config.algo, monitor.policy, env, monitor.progress, config.seed, monitor.update)


def _hold(folder: RunFolder, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(folder.path / ".lock", timeout=0))
    except Timeout as error:
        raise UsageError(f"Another process is training in {folder.path}. Stop it first.") from error
