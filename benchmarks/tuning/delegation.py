"""Print the parameters of SpindleFlow's heuristic and blind rule, and what memory adds to the first."""

from functools import cache

from benchmarks.tuning import mean_score
from opsarena.simulators.delegation import Delegation
from opsarena.simulators.delegation.baselines import Habits, Preference, by_preference, move_of, remembering, route
from opsarena.simulators.delegation.state import (
    BROADCAST,
    CALL,
    CALL_IN_PARALLEL,
    CLARIFY,
    COMMAND_COUNT,
    CONDITIONAL,
    FAN_OUT,
    MODES,
    PARALLEL,
    VERB_COUNT,
)
from opsarena.simulators.tuning import coordinate_search

GRID = {
    "doubt_below": [-9.0, 0.0, 0.3, 0.6, 0.9, 1.2, 1.6, 9.0],
    "clarify_above": [-1.0, 0.03, 0.06, 0.12, 1.0],
    "hint_worth": [0.3, 0.6, 1.0, 2.0, 4.0],
    "failed_worth": [-9.0, -1.0, -0.5, 0.0, 1.0, 2.0, 4.0],
    "least_merit": [-9.0, -1.5, -1.0, -0.5, 0.0],
    "delegate_below": [-9.0, 0.0, 0.5, 1.0, 1.5, 2.0, 9.0],
    "replace_below": [0.0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9],
    "requeue_below": [0.0, 0.3, 0.4, 0.5, 0.6, 0.8],
    "mediate_from": [1, 2, 9],
    "batch": [1, 2, 3, 4, 5],
    "first_mode": list(range(len(MODES))),
    "later_mode": list(range(len(MODES))),
    "iterate_above": [4.0, 5.0, 6.0, 7.0, 9.0, 99.0],
    "overrun": [-1.0, -0.5, 0.0, 0.5, 1.0, 1.5],
}
LEAST_GAIN = 0.001  # for which a move is kept in the blind rule
STARTS = [
    Habits(0.6, 0.06, 1.0, 0.0, -9.0, -9.0, 0.6, 0.0, 1, batch, mode, PARALLEL, 9.0, 0.0)
    for batch, mode in [(5, FAN_OUT), (3, BROADCAST)]
]


def openings(specialists):
    """Where the search for the blind rule starts: no moves, a small batch, and the widest."""
    queues, calls = ([move_of(slot, verb) for slot in range(specialists)] for verb in (CALL_IN_PARALLEL, CALL))
    return [
        Preference((), CONDITIONAL),
        Preference((*queues[:3], calls[3]), FAN_OUT),
        Preference((CLARIFY, *queues, *calls), CONDITIONAL),
    ]


def placings(preference, move):
    """The preference without `move`, and with it in each place."""
    rest = tuple(other for other in preference.moves if other != move)
    orders = [rest, *((*rest[:place], move, *rest[place:]) for place in range(len(rest) + 1))]
    return [preference._replace(moves=order) for order in orders]


def climb(score, preference, choices):
    """Find the best place for each move in turn and then the best mode, until a round gains nothing."""
    while True:
        before = score(preference)
        for move in choices:
            preference = max(placings(preference, move), key=lambda p: score(p) - LEAST_GAIN * len(p.moves))
        preference = max((preference._replace(mode=mode) for mode in range(len(MODES))), key=score)
        if score(preference) < before + LEAST_GAIN:
            return preference, score(preference)


def tune(task):
    env, small = Delegation(task, size=2000), Delegation(task, size=400)

    def heuristic(habits):
        return mean_score(env, lambda seen: route(seen.features, seen.mask, habits))

    def with_memory(habits):
        return mean_score(env, remembering(habits))

    @cache
    def blind(preference):
        return mean_score(small, lambda seen: by_preference(seen.mask, preference))

    choices = range(CLARIFY, COMMAND_COUNT + len(env.bank.specialists) * VERB_COUNT)
    searches = {
        "heuristic": [coordinate_search(heuristic, start, GRID) for start in STARTS],
        "with memory": [coordinate_search(with_memory, STARTS[0], GRID)],
        "blind": [climb(blind, start, choices) for start in openings(len(env.bank.specialists))],
    }
    for name, found in searches.items():
        print(task, name, *max(found, key=lambda pair: pair[1]), flush=True)


if __name__ == "__main__":
    for name in Delegation.tasks:
        tune(name)
