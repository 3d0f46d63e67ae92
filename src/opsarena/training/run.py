"""A training run from start to finish."""

import gc
from contextlib import ExitStack, closing
from dataclasses import asdict, replace

from filelock import FileLock, Timeout

from opsarena.algos.settings import SB3Settings, SFTSettings
from opsarena.envs.factory import with_files_read
from opsarena.envs.seeds import VALIDATION
from opsarena.errors import UsageError
from opsarena.evaluation.results import Result
from opsarena.policies.store import read_policy, save_policy
from opsarena.training.assembly import (
    heuristic_uses,
    initial_policy,
    new_algorithm,
    new_progress,
    sft_examples,
    training_env,
    warm_weights,
)
from opsarena.training.compatibility import require_compatible
from opsarena.training.config import RunConfig, parse_config, read_config, write_config
from opsarena.training.devices import device_of, use_threads
from opsarena.training.fit import fit
from opsarena.training.folder import RunFolder, require_unused
from opsarena.training.judge import Judge
from opsarena.training.monitor import Monitor
from opsarena.training.testing import Comparison, env_label, run_test, show
from opsarena.training.tracking import Tracker, tracking


def train(config: RunConfig, resumed: RunFolder | None = None) -> Result | None:
    """Train, test and report. Returns the result, or None if `eval.episodes` is 0."""
    use_threads(config.trainer)
    config = replace(config, env=with_files_read(config.env))
    with ExitStack() as stack:
        folder, tracker = _learn(config, resumed, stack)
        gc.collect()  # the trainer's cycles would keep its model in memory beside those under test
        result = None
        if config.eval.episodes:
            comparison = Comparison(config.env, config.eval, config.algo.cost_limits, runs=[folder])
            result = run_test(comparison, folder, tracker, device_of(config.trainer))
    show(result, folder, tracker)
    return result


def _learn(config: RunConfig, folder: RunFolder | None, outer: ExitStack) -> tuple[RunFolder, Tracker]:
    """Everything that can be refused is built before the folder is. The tracker stays open in `outer`."""
    if folder is None:
        require_unused(config.run_dir)
    device, evaluation = device_of(config.trainer), config.eval
    with ExitStack() as stack:
        env = stack.enter_context(closing(training_env(config)))
        require_compatible(config, env)
        progress = new_progress(config, env)
        judge = None
        if evaluation.episodes:
            judge = Judge(config.env, evaluation, VALIDATION, evaluation.validation_episodes, device)
            stack.enter_context(closing(judge))
        if folder is None:
            policy = initial_policy(config, env, device)
            warm = warm_weights(policy, config.init_from) if config.init_from else None
            examples = sft_examples(config, policy, env) if isinstance(config.algo, SFTSettings) else []
            notes = {**progress.counters(), "heuristic_used_as": heuristic_uses(config)}
            folder = RunFolder.create(config.run_dir, f"{config.env.name}-{config.algo.name}")
            _hold(folder, outer)
            save_policy(policy, folder.untrained, **notes)
            if warm:
                policy.load_weights(warm)
                save_policy(policy, folder.warm_start, **notes)
        else:
            _hold(folder, outer)
            policy = read_policy(folder.first, device)

        config = replace(config, run_dir=str(folder.path))
        write_config(config, folder.config)
        tracker = outer.enter_context(tracking(config.logger, folder, asdict(config)))
        tracker.upload(folder.config)
        monitor = Monitor(folder, tracker, judge if evaluation.every != 0 else None, policy, progress)
        stack.enter_context(closing(monitor))
        if isinstance(config.algo, SB3Settings):
            from opsarena.algos.sb3 import train_with_sb3  # only this path needs Stable-Baselines3

            train_with_sb3(config.algo, policy, env, progress, config.seed, monitor.update)
        elif isinstance(config.algo, SFTSettings):
            from opsarena.algos.sft import train_with_sft  # and only this one TRL

            train_with_sft(config.algo, policy, examples, progress, config.seed, monitor.update)
        else:
            fit(new_algorithm(config, policy, env, progress), config.trainer, folder, monitor)
        monitor.finish(f"{config.algo.name} on {env_label(config.env)}")
    return folder, tracker


def join(folder: RunFolder) -> None:
    """Take part in a run as one of its further ranks."""
    config = parse_config(read_config(folder.config))
    use_threads(config.trainer)
    policy = read_policy(folder.first, device_of(config.trainer))
    with closing(training_env(config)) as env:
        fit(
            new_algorithm(config, policy, env, new_progress(config, env)),
            config.trainer,
            folder,
            monitor=None,
        )


def _hold(folder: RunFolder, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(folder.path / ".lock", timeout=0))
    except Timeout as error:
        raise UsageError(f"Another process is training in {folder.path}. Stop it first.") from error
