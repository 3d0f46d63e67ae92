"""A training run from start to finish."""

import gc
import logging
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from opsarena.algos.demonstrations import Example
from opsarena.algos.progress import Progress
from opsarena.algos.settings import SB3Settings, SFTSettings
from opsarena.envs.batch import BatchEnv
from opsarena.envs.seeds import VALIDATION
from opsarena.errors import UsageError
from opsarena.policies.base import Policy
from opsarena.policies.store import read_policy, save_policy
from opsarena.report.pages import write_run_report
from opsarena.training import assembly
from opsarena.training.compatibility import require_compatible
from opsarena.training.config import RunConfig, write_config
from opsarena.training.devices import device_of, use_threads
from opsarena.training.fit import fit
from opsarena.training.folder import RunFolder, require_unused
from opsarena.training.history import read_series
from opsarena.training.judge import Judge
from opsarena.training.launch import leads
from opsarena.training.monitor import Monitor
from opsarena.training.publishing import Publisher
from opsarena.training.testing import Comparison, run_label, run_test, show
from opsarena.training.tracking import Tracker, require_logger, tracking

log = logging.getLogger(__name__)


def train(config: RunConfig, folder: RunFolder | None = None, sweep: RunFolder | None = None) -> None:
    """Train, test and report: in a new folder, or going on with whatever `folder` holds."""
    config = assembly.self_contained(config)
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
                policy.load_weights(assembly.warm_weights(policy, config.init_from))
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
        progress, judge = assembly.new_progress(config, env), None
        if evaluation.episodes:
            judge = Judge(config.env, evaluation, VALIDATION, evaluation.validation_episodes, device)
            stack.enter_context(closing(judge))
        publisher = outer.enter_context(closing(Publisher(config))) if config.hub.repo else None
        if folder and (folder.checkpoint.exists() or folder.final.exists()):
            policy, examples = read_policy(folder.first, device), list[Example]()
        else:
            folder, policy, examples = _begin(config, folder, env, progress, outer)

        config = replace(config, run_dir=str(folder.path))
        write_config(config, folder.config)
        tracker = outer.enter_context(tracking(config.logger, folder, asdict(config), sweep))
        tracker.upload(folder.config)
        if folder.checkpoint.exists() or not folder.final.exists():
            judge = judge if evaluation.every != 0 else None
            monitor = Monitor(folder, tracker, judge, policy, progress, publisher if config.hub.checkpoints else None)
            stack.enter_context(closing(monitor))
            _run_trainer(config, env, examples, monitor)
            monitor.finish(run_label(config))
        tracker.upload(folder.final, folder.best, folder.untrained, folder.warm_start, folder.curve, folder.metrics)
    return folder, tracker, publisher


def _begin(
    config: RunConfig, folder: RunFolder | None, env: BatchEnv, progress: Progress, outer: ExitStack
) -> tuple[RunFolder, Policy, list[Example]]:
    """The folder, with the first policy saved in it; that policy; and any examples that it is to learn from."""
    policy = assembly.initial_policy(config, env, device_of(config.trainer))
    warm = assembly.warm_weights(policy, config.init_from) if config.init_from else None
    examples = assembly.sft_examples(config, policy, env) if isinstance(config.algo, SFTSettings) else []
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
    return folder, policy, examples


def _run_trainer(config: RunConfig, env: BatchEnv, examples: list[Example], monitor: Monitor) -> None:
    policy, progress = monitor.policy, monitor.progress
    if isinstance(config.algo, SB3Settings):
        from opsarena.algos.sb3 import train_with_sb3  # only this path needs Stable-Baselines3

        train_with_sb3(config.algo, policy, env, progress, config.seed, monitor.update)
    elif isinstance(config.algo, SFTSettings):
        from opsarena.algos.sft import train_with_sft  # and only this one TRL

        train_with_sft(config.algo, policy, examples, progress, config.seed, monitor.update)
    else:
        fit(assembly.new_algorithm(config, policy, env, progress), config, monitor)


def _hold(folder: RunFolder, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(folder.path / ".lock", timeout=0))
    except Timeout as error:
        raise UsageError(f"Another process is training in {folder.path}. Stop it first.") from error
