"""The built-in rewards that are right or wrong. Each turns what a row expects into a test of an answer."""

import json
import re
import threading
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any
from unicodedata import normalize

Test = Callable[[str], bool | None]
"""None if the row turns out to give nothing to compare with."""

# A hyphen that follows a word or a bracket is a dash or a subtraction, and not a sign.
NUMBER = re.compile(r"(?:(?<![\w)])-[$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
NOT_PLAIN = re.compile(
    r"""[-$€£\s]*(?:
        0,\d+ | [\d.]+,(?:\d{1,2}|\d{4,}) | \d+\.[\d.]+,\d+  # a decimal comma
        | \d{1,3}(?:[\s'\u2019]\d{3})+(?:[.,]\d+)? | \d{1,3}(?:\.\d{3}){2,}  # thousands, grouped in another way
        | [\d.,]+[eE][-+]?\d+ | \d+/\d+ | \([\d.,]+\) | [\d.,]+-  # an exponent, a fraction, an accountant's negative
    )[%$€£\s]*""",
    re.VERBOSE,
)
PROSE_OR_DELIMITED = re.compile(
    r"(?<![\\{a-z])(?:[a-z]{3,}[\s:]|[a-z]{2} [a-z]{2})|\n|\$|\\boxed|\\[(\[]", re.IGNORECASE
)
FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def exact_match(expected: str) -> Test:
    return lambda answer: normalize("NFC", answer) == normalize("NFC", expected)


def last_number(expected: str) -> Test:
    if NOT_PLAIN.fullmatch(expected):
        raise ValueError(f"{expected!r} is not a plain number. Write it as digits with a decimal point")
    if (number := last_number_in(expected)) is None:
        raise ValueError(f"there is no number in {expected!r:.80}")
    return lambda answer: last_number_in(answer) == number


def last_number_in(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(re.sub("[,$€£]", "", numbers[-1])) if numbers else None


def math(expected: str) -> Test:
    def test(answer: str) -> bool | None:
        from math_verify import verify

        gold = _parsed(expected)
        return bool(verify(gold, _parsed(answer), timeout_seconds=_math_seconds())) if gold else None

    return test


@lru_cache(maxsize=4096)
def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    latex = text if PROSE_OR_DELIMITED.search(text) else f"${text.rstrip('.')}$"  # bare LaTeX needs delimiters
    return parse(latex, parsing_timeout=_math_seconds())


def _math_seconds() -> int | None:
    """math-verify keeps time by a signal, which only the main thread can receive."""
    return 5 if threading.current_thread() is threading.main_thread() else None


def regex(pattern: str) -> Test:
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from error
    return lambda answer: compiled.fullmatch(answer) is not None


@lru_cache(maxsize=1024)
def json_schema(text: str) -> Test:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        schema = json.loads(text)
        if not isinstance(schema, dict):
            raise ValueError("it must be an object")
        validator_for(schema).check_schema(schema)
    except (ValueError, SchemaError) as error:
        raise ValueError(f"this is not a JSON schema: {str(error).splitlines()[0]}") from error
    validator = validator_for(schema)(schema, registry=Registry())  # an empty registry fetches no address

    def test(answer: str) -> bool:
        fenced = FENCE.fullmatch(answer)
        try:
            return bool(validator.is_valid(json.loads(fenced[1] if fenced else answer, parse_constant=int)))
        except (ValueError, RecursionError):  # `int` refuses NaN and Infinity, as JSON does
            return False

    return test


OF_ANSWERS: dict[str, Callable[[str], Test]] = {"exact_match": exact_match, "last_number": last_number, "math": math}
OF_FORMATS: dict[str, Callable[[str], Test]] = {"regex": regex, "json_schema": json_schema}
