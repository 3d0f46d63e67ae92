"""A training run from start to finish."""

import gc
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from opsarena.algos.learner import Learner
from opsarena.envs.seeds import VALIDATION
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.errors import UsageError
from opsarena.evaluation.evaluator import Evaluator
from opsarena.folder import Job, RunFolder, require_unused
from opsarena.parts import as_data
from opsarena.policies.store import read_policy, save_policy
from opsarena.report.images import draw_learning_curve
from opsarena.report.pages import write_run_report
from opsarena.tracking.history import read_series
from opsarena.tracking.logger import RunLogger, logger_class, tracking
from opsarena.training import assembly
from opsarena.training.callbacks.completions import Completions
from opsarena.training.callbacks.publisher import Publisher
from opsarena.training.callbacks.stall_warnings import StallWarnings
from opsarena.training.callbacks.validation import Validation
from opsarena.training.compatibility import require_compatible
from opsarena.training.config import RunConfig, write_config
from opsarena.training.devices import device_of, use_threads
from opsarena.training.fit import chosen_options, fit
from opsarena.training.launch import leads
from opsarena.training.testing import Comparison, run_test, show

log = logging.getLogger(__name__)


def train(config: RunConfig, folder: RunFolder | None = None, job: Job | None = None) -> RunFolder:
    """Train, test and report: in a new folder, or going on with whatever `folder` holds."""
    config = assembly.self_contained(config, new=folder is None or not folder.config.exists())
    if not leads(config.trainer):
        return join(replace(config, run_dir=str(folder.path)) if folder else config)
    use_threads(config.trainer)
    logger_class(config.logger)
    with ExitStack() as stack:
        logger, publisher = _learn(config, folder, job, stack)
        gc.collect()  # the trainer's cycles would keep its model in memory beside those under test
        folder, result = logger.folder, None
        if config.eval.episodes:
            comparison = Comparison(config.env, config.eval, config.algo.cost_limits, runs=[folder])
            result = run_test(comparison, folder, logger, device_of(config.trainer))
        else:
            write_run_report(folder.report, config.label, None, read_series(folder.metrics), None)
            logger.upload(folder.report)
        if publisher:
            publisher.push_run(folder, result)
    show(result, logger)
    return folder


def join(config: RunConfig) -> RunFolder:
    """Take part in a run as one of its further ranks."""
    if config.run_dir is None:
        raise UsageError("Ranks that start apart need run_dir=FOLDER, in a place that they all can read.")
    use_threads(config.trainer)
    folder, device = RunFolder(Path(config.run_dir).expanduser().absolute()), device_of(config.trainer)
    with closing(assembly.training_env(config)) as env:
        if folder.checkpoint.exists():
            policy = read_policy(folder.first, device, config.env)
        else:
            policy = assembly.initial_policy(config, env, device)
            if config.init_from:
                policy.load_weights(assembly.warm_weights(policy, env, config.init_from))
        callbacks = [Validation(None, lambda: None)] if _validates(config) else []
        fit(assembly.new_algorithm(config, policy, env), config, folder, chosen_options(config), callbacks, [])
    return folder


def _learn(
    config: RunConfig, folder: RunFolder | None, job: Job | None, outer: ExitStack
) -> tuple[RunLogger, Publisher | None]:
    """Everything that can be refused is built before the folder is. What is returned stays open in `outer`."""
    if folder is None:
        require_unused(config.run_dir)
    else:
        _hold(folder, outer)
    device, options = device_of(config.trainer), chosen_options(config)
    with ExitStack() as stack:
        env = stack.enter_context(closing(assembly.training_env(config)))
        require_compatible(config, env)
        evaluator = algorithm = None
        if config.eval.episodes:
            evaluator = Evaluator(config.env, config.eval, VALIDATION, config.eval.validation_episodes, device)
            stack.enter_context(closing(evaluator))
        publisher = outer.enter_context(closing(Publisher(config))) if config.hub.repo else None
        if folder and folder.checkpoint.exists():
            algorithm = assembly.new_algorithm(config, read_policy(folder.first, device, config.env), env)
        elif not (folder and folder.final.exists()):
            folder, algorithm = _begin(config, folder, env, outer)

        config = replace(config, run_dir=str(folder.path))
        write_config(config, folder.config)
        logger = outer.enter_context(tracking(config.logger, folder, as_data(config), job))
        logger.upload(folder.config)
        if algorithm:
            _fit(algorithm, config, logger, options, evaluator, publisher if config.hub.checkpoints else None)
        logger.upload(folder.final, folder.best, folder.untrained, folder.warm_start, folder.curve, folder.metrics)
        logger.log_policy(folder.final)
    return logger, publisher


def _begin(config: RunConfig, folder: RunFolder | None, env: AnyBatch, outer: ExitStack) -> tuple[RunFolder, Learner]:
    """The folder, with the first policy saved in it, and what is to train that."""
    policy = assembly.initial_policy(config, env, device_of(config.trainer))
    warm = assembly.warm_weights(policy, env, config.init_from) if config.init_from else None
    assembly.require_room(policy, env)
    algorithm = assembly.new_algorithm(config, policy, env)
    notes = {**algorithm.progress.counters(), "heuristic_used_as": assembly.heuristic_uses(config)}
    if folder is None:
        folder = RunFolder.create(config.run_dir, f"{config.env.name}-{config.algo.label}")
        _hold(folder, outer)
    elif folder.config.exists():
        log.warning("%s has no checkpoint, so it starts again from the beginning.", folder.path)
    write_config(replace(config, run_dir=str(folder.path)), folder.config)
    save_policy(policy, folder.untrained, **notes)
    if warm:
        policy.load_weights(warm)
        save_policy(policy, folder.warm_start, **notes)
    return folder, algorithm


def _fit(
    algorithm: Learner,
    config: RunConfig,
    logger: RunLogger,
    options: dict[str, Any],
    evaluator: Evaluator | None,
    publisher: Publisher | None,
) -> None:
    """As the first rank, which validates, warns, logs and keeps the folder."""

    def save(place: Path) -> None:
        save_policy(algorithm.policy, place, **assembly.notes_on(algorithm, folder))

    folder, env, spaces, progress = logger.folder, algorithm.env, algorithm.policy.spec.spaces, algorithm.progress
    logger.env_steps = lambda: progress.env_steps
    validation = Validation(evaluator, keep_best=lambda: save(folder.best)) if _validates(config) else None
    completions = Completions(env) if isinstance(env, TextBatch) else None
    stalls = StallWarnings(continuous=config.model.kind != "language" and bool(spaces and spaces.spec.low))
    callbacks = list(filter(None, [validation, completions, stalls, publisher]))
    fit(algorithm, config, folder, options, callbacks, [*logger.stock, logger])
    if progress.fraction < 1:
        log.warning("A callback ended training early, after %s steps.", f"{progress.env_steps:,}")
    if completions:
        completions.write(folder.completions)
    save(folder.final)
    if validation and validation.curve:
        draw_learning_curve(folder.curve, config.label, validation.measure, validation.curve, validation.baselines)


def _validates(config: RunConfig) -> bool:
    return config.eval.episodes > 0 and config.eval.every != 0


def _hold(folder: RunFolder, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(folder.path / ".lock", timeout=0))
    except Timeout as error:
        raise UsageError(f"Another process is training in {folder.path}. Stop it first.") from error
