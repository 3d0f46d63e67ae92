"""Print the parameters of ARYA-X's heuristic and blind rule."""

from itertools import product

from benchmarks.tuning import mean_score
from opsarena.simulators.sensors import Sensors
from opsarena.simulators.sensors.baselines import Doctrine, by_posting, share_out
from opsarena.simulators.sensors.state import COMMAND, OWNERS
from opsarena.simulators.sensors.tasks import TARGET_SLOTS
from opsarena.simulators.tuning import coordinate_search

GRID = {
    "horizon": [2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 12.0],
    "rising_bonus": [0.0, 0.25, 0.5, 1.0, 1.5, 2.5],
    "loyalty": [0.0, 0.15, 0.3, 0.6, 1.0, 2.0],
    "deference": [0.0, 0.4, 0.8, 1.2, 1.6, 2.0, 2.5, 4.0],
    "takeover": [0.0, 0.15, 0.3, 0.5, 1.0],
    "least_worth": [0.0, 0.1, 0.2, 0.4, 0.7, 1.0],
    "overrule_above": [0.0, 0.1, 0.25, 0.4, 0.6, 1.0, 9.0],
}
START = Doctrine(4.0, 0.5, 0.15, 2.5, 0.3, 0.2, 0.6)
LEAST_GAIN = 0.001  # in score, for an edit to the blind rule to be kept


def best_doctrine(task):
    env = Sensors(task, size=400)
    return coordinate_search(lambda rule: mean_score(env, lambda seen: share_out(seen, rule)), START, GRID)


def edits(order, slot):
    """The order without `slot`, with it first, and with it last."""
    others = tuple(other for other in order if other != slot)
    return sorted({others, (slot, *others), (*others, slot)} - {order})


def best_posting(task):
    """Deal the slots out among the sensors, then edit one order at a time until no edit helps."""
    env = Sensors(task, size=100)

    def score(posting):
        return mean_score(env, lambda seen: by_posting(seen.mask, posting))

    sensors = range(env.task.sensors)
    best = {(OWNERS[sensor], sensor): tuple(range(sensor, TARGET_SLOTS, len(sensors))) for sensor in sensors}
    best |= {(COMMAND, sensor): (sensor,) for sensor in sensors}
    best_score, improved = score(best), True
    while improved:
        improved = False
        for key, slot in product(best, range(TARGET_SLOTS)):
            for order in edits(best[key], slot):
                if (trial_score := score(best | {key: order})) > best_score + LEAST_GAIN:
                    best, best_score, improved = best | {key: order}, trial_score, True
    return best, best_score


if __name__ == "__main__":
    for name in Sensors.tasks:
        print(name, *best_doctrine(name), *best_posting(name), flush=True)
