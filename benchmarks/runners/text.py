"""A text task on which both sides write the same number of tokens: random weights all but never end a reply."""

import json
import zlib
from contextlib import contextmanager
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

SHAPE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE_TOKENS = 30  # that its chat template adds to a prompt
WORDS = "one two three four five six seven eight nine ten red green blue cat dog house tree river stone".split()  # noqa: SIM905
GRPO = "algo=grpo algo.envs=2 algo.group_size=8 algo.kl_penalty=0.01 algo.kl_estimator=sampled total_steps=32"


def checksum(completions, **_):
    """Any reward will do under which no group is tied."""
    return [zlib.crc32(str(each).encode()) / 2**32 for each in completions]


@contextmanager
def task(prompt_tokens, reply_tokens):
    """The words of the run, on a model of SmolLM2's shape."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    with TemporaryDirectory() as folder:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPE), dtype=torch.float32).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SHAPE).save_pretrained(folder)
        yield task_for(folder, prompt_tokens - TEMPLATE_TOKENS, reply_tokens)


def task_for(model, prompt_words, reply_tokens):
    """The prompts are written in the model's folder. Each of their words is one token."""
    prompts = (" ".join(Random(row).choices(WORDS, k=prompt_words)) for row in range(1000))
    rows = (json.dumps({"prompt": [{"role": "user", "content": prompt}]}) for prompt in prompts)
    Path(model, "prompts.jsonl").write_text("\n".join(rows))
    return (
        f"{GRPO} env=prompts env.data={model}/prompts.jsonl env.rewards=[{__name__}:checksum] "
        f"model.name={model} model.max_new_tokens={reply_tokens}"
    )
