import ast
from pathlib import Path

import opsarena

LAYERS = [
    "envs",
    "simulators",
    "policies",
    "rollouts",
    "algos",
    "evaluation",
    "report",
    "tracking",
    "training",
    "apps",
    "cli",
]


def imports_of(layer):
    for path in (Path(opsarena.__file__).parent / layer).rglob("*.py"):
        if path.match("envs/sensors.py"):  # a released name, which leads to a simulator
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield node.module
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


def test_a_layer_imports_only_those_before_it_and_only_the_last_knows_hydra():
    for index, layer in enumerate(LAYERS[:-1]):
        barred = ("hydra", "omegaconf", *(f"opsarena.{later}" for later in LAYERS[index + 1 :]))
        assert [name for name in imports_of(layer) if name.startswith(barred)] == []
