"""Train, save, reload and evaluate every environment x algorithm x model, briefly: `python -m benchmarks.grid`.

It borrows the tests' helpers and their tiny random language model. The tests themselves run every pair of choices.
"""

import os
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

if __name__ == "__main__":
    sys.path.insert(0, os.fspath(Path(__file__).parents[1] / "tests"))
    from support.grid import ALGORITHMS, ENVIRONMENTS, MODELS, check
    from support.models import save_tiny_model

    with TemporaryDirectory() as model:
        save_tiny_model("llama", model)
        for case in product(ENVIRONMENTS, ALGORITHMS, MODELS):
            with (
                TemporaryDirectory() as folder,
                chdir(folder),
                redirect_stdout(StringIO()),
                redirect_stderr(StringIO()),
            ):
                check(*case, model)
            print(*case, "works", flush=True)
