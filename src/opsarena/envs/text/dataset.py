"""The rows of a prompt file: checked, split, and named by seeds."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from opsarena.envs.seeds import TEST, TRAINING, VALIDATION
from opsarena.envs.text.data_files import MOST_ROWS, Record, read_records
from opsarena.envs.text.settings import PromptsSettings
from opsarena.envs.text.types import Message
from opsarena.errors import UsageError, unknown
from opsarena.tables import SPLITS, key

log = logging.getLogger(__name__)

STREAMS = {"training": TRAINING, "validation": VALIDATION, "test": TEST}
HELD_OUT = {"test": (0.0, 0.1), "validation": (0.1, 0.2)}  # the hashes that each takes, if the data lacks that split
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Row:
    origin: str
    prompt: str | list[Message]
    answer: str | None  # as JSON, if it was not text
    values: Mapping[str, Any]  # every column, by its `key`


@dataclass(frozen=True, eq=False)
class Dataset:
    rows: Sequence[Row]
    columns: Sequence[str]  # as they are spelt, and without the prompt's
    splits: Mapping[range, Sequence[int]]  # each stream's places in `rows`
    fingerprint: str

    def place(self, seed: int) -> int:
        stream = next((stream for stream in self.splits if seed in stream), TRAINING)
        return self.splits[stream][(seed - stream.start) % len(self.splits[stream])]

    def training_rows(self, most: int | None = None) -> list[Row]:
        return [self.rows[place] for place in self.splits[TRAINING][:most]]


def load_dataset(settings: PromptsSettings) -> Dataset:
    """A process reads its data once, and again only if the files change."""
    path = Path(settings.data).expanduser()
    files = sorted(file.absolute() for file in [path, *path.rglob("*")] if file.is_file())
    stamps = tuple((file, file.stat().st_mtime_ns, file.stat().st_size) for file in files)
    return _load(settings.data, settings.subset, key(settings.prompt_column), key(settings.answer_column), stamps)


@lru_cache(maxsize=2)
def _load(data: str, subset: str | None, prompt_column: str, answer_column: str, stamps: object) -> Dataset:
    records = list(islice(read_records(data, subset, [prompt_column, answer_column, "split"]), MOST_ROWS + 1))
    if not 0 < len(records) <= MOST_ROWS:
        raise UsageError(f"{data} has no rows." if not records else f"{data} is over the limit of {MOST_ROWS:,} rows.")
    rows = [_row(record, prompt_column, answer_column) for record in records]
    columns = dict.fromkeys(name for record in records for name in record.values if key(name) != prompt_column)
    names = _split(data, rows, _own_splits(records, rows))
    shuffled = sorted(range(len(rows)), key=lambda place: _hash(str(place)))  # so that any stretch is a fair sample
    splits = {stream: [place for place in shuffled if names[place] == name] for name, stream in STREAMS.items()}
    fingerprint = sha256()
    for row, name in zip(rows, names, strict=True):
        fingerprint.update(json.dumps([row.values, name], sort_keys=True, default=str).encode())
    return Dataset(rows, list(columns), splits, fingerprint.hexdigest())


def _row(record: Record, prompt_column: str, answer_column: str) -> Row:
    values = {key(name): value for name, value in record.values.items()}
    if prompt_column not in values:
        raise UsageError(
            f"{record.origin}: there is no '{prompt_column}' column, only {', '.join(record.values) or 'nothing'}. "
            "Name the column of prompts with env.prompt_column."
        )
    answer = values.get(answer_column)
    if not isinstance(answer, str | None):
        answer = json.dumps(answer, ensure_ascii=False, default=str)
    row = Row(record.origin, _prompt(values[prompt_column], record.origin), (answer or "").strip() or None, values)
    try:
        f"{row.answer}{json.dumps(row.prompt, ensure_ascii=False, default=str)}".encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{row.origin}: {error.object[error.start]!a} is half of a character.") from error
    return row


def _prompt(value: Any, origin: str) -> str | list[Message]:
    if not value or (isinstance(value, str) and value.isspace()):
        raise UsageError(f"{origin}: the prompt is empty.")
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise UsageError(f"{origin}: a prompt is text or a list of messages, not {value!r:.80}.")
    # Arrow gives every message all the keys that any has.
    messages = [{name: part for name, part in message.items() if part is not None} for message in value]
    for number, message in enumerate(messages, 1):
        if "tool_calls" in message:
            message.setdefault("content", "")
        if message.get("role") not in ROLES or not isinstance(message.get("content"), str):
            raise UsageError(f"{origin}: message {number} needs a 'role' ({', '.join(ROLES)}) and text as 'content'.")
    if messages[-1]["role"] == "assistant":
        raise UsageError(f"{origin}: the prompt ends with the assistant's message. Move that to the answer column.")
    return messages


def _own_splits(records: Sequence[Record], rows: Sequence[Row]) -> list[str]:
    """By how the rows were stored, or else by a `split` column, unless that is about something else."""
    stored = [record.split or "training" for record in records]
    cells = [key(str(row.values.get("split") or "")) for row in rows]
    if set(stored) != {"training"} or not SPLITS.keys() & cells:
        return stored
    for row, cell in zip(rows, cells, strict=True):
        if cell not in SPLITS:
            raise UsageError(f"{row.origin}: {unknown('split', cell, STREAMS)}")
    return [SPLITS[cell] for cell in cells]


def _split(data: str, rows: Sequence[Row], own: list[str]) -> list[str]:
    """Each row's split. A held-out split that the data lacks is taken from its training rows."""
    hashes = [_hash(_wording(row.prompt)) for row in rows]
    training = {each for each, name in zip(hashes, own, strict=True) if name == "training"}
    lacking = [name for name in HELD_OUT if name not in own]
    if len(training) <= len(lacking):
        raise UsageError(
            f"{data} has {len(training)} different training prompts, and needs at least {len(lacking) + 1}"
            + (f", since its {' and '.join(lacking)} prompts are taken from them." if lacking else ".")
        )
    if seen := [
        row for row, each, name in zip(rows, hashes, own, strict=True) if name != "training" and each in training
    ]:
        log.warning("%d held-out prompts are training prompts too, such as %s.", len(seen), seen[0].origin)
    taken: dict[float, str] = {}
    for done, name in enumerate(lacking):
        low, high = HELD_OUT[name]
        left = sorted(training - taken.keys())
        chosen = [each for each in left if low <= each < high] or left[:1]  # even a tiny file fills every split
        taken |= dict.fromkeys(chosen[: len(left) - len(lacking) + done], name)
    return [taken.get(each, name) if name == "training" else name for each, name in zip(hashes, own, strict=True)]


def _wording(prompt: str | list[Message]) -> str:
    """A prompt counts as repeated whatever its case and spacing, and whether it is text or one message."""
    text = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    return " ".join(normalize("NFC", text).casefold().split())


def _hash(text: str) -> float:
    """Uniform between 0 and 1."""
    return int.from_bytes(sha256(text.encode()).digest()[:6]) / 2**48
