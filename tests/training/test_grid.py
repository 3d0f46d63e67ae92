import pytest

from support.grid import ALGORITHMS, ENVIRONMENTS, MODELS, check

# A Latin square: any two choices meet at least once.
PAIRS = [
    (env, algo, list(MODELS)[(row + column) % len(MODELS)])
    for row, env in enumerate(ENVIRONMENTS)
    for column, algo in enumerate(ALGORITHMS)
]


@pytest.mark.slow
@pytest.mark.parametrize(("env", "algo", "model"), PAIRS)
def test_environments_algorithms_and_models_combine(tiny_model, env, algo, model):
    check(env, algo, model, tiny_model())
