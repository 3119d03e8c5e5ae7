"""Conversion of a flag's tokens to a Python value.

A converter receives the tokens of every occurrence of its flag: lists and formulas accumulate, and
two different values of any other flag are an error. Cyclopts' own conversion is not used, because
it reads a level or a column named "none" as `None`, and rounds "1.5" to an integer.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Literal, get_args, get_origin

from cyclopts import Parameter, Token

# Joins several values of a list in one token. A process argument cannot contain it.
VALUE_SEPARATOR = "\0"

type Converter = Callable[[Any, Sequence[Token]], Any]


def parse_single_value(value_type: Any, tokens: Sequence[Token]) -> Any:
    """Return the flag's value as `value_type`: `str`, `int`, `float` or a `Literal` of strings."""
    value, *other_values = (_parse_scalar(value_type, token.value) for token in tokens)
    for other_value in other_values:
        if other_value != value:
            raise ValueError(f"It is given twice, as {value!r} and {other_value!r}.")
    return value


def _parse_scalar(value_type: Any, text: str) -> Any:
    if get_origin(value_type) is Literal:
        if text not in get_args(value_type):
            raise ValueError(f"Expected one of {', '.join(get_args(value_type))}, not {text!r}.")
        return text
    try:
        return value_type(text)
    except ValueError:
        expected = "an integer" if value_type is int else "a number"
        raise ValueError(f"Expected {expected}, not {text!r}.") from None


def parse_list(_: Any, tokens: Sequence[Token]) -> list[str]:
    return [value for token in tokens for value in token.value.split(VALUE_SEPARATOR)]


def declare_flag(
    metavar: str, converter: Converter = parse_single_value, **options: Any
) -> Parameter:
    """Declare a flag that takes one token each time that it is given."""

    def convert_tokens(value_type: Any, tokens: Sequence[Token]) -> Any:
        try:
            return converter(value_type, tokens)
        except ValueError as error:
            raise ValueError(f"Invalid {tokens[0].keyword}. {error}") from None

    # With `n_tokens=-1`, a repeated flag adds its token instead of replacing the earlier one.
    return Parameter(
        metavar=metavar, converter=convert_tokens, n_tokens=-1, accepts_keys=False, **options
    )


def declare_list_flag(metavar: str, converter: Converter = parse_list, **options: Any) -> Parameter:
    """Declare a flag that takes one or more space-separated tokens: `--sites a b`."""
    return declare_flag(f"{metavar}...", converter, consume_multiple=1, **options)


def parse_formula(_: Any, tokens: Sequence[Token]) -> str:
    """Return the sum of the distinct formulas."""
    return " + ".join(dict.fromkeys(token.value for token in tokens))


def parse_cell_type_map(_: Any, tokens: Sequence[Token]) -> dict[str, list[str]]:
    """Parse tokens of the form NAME=TYPE,TYPE."""
    cell_types: dict[str, list[str]] = {}
    for token in tokens:
        name, separator, values = token.value.rpartition("=")
        if not separator:
            raise ValueError(f"Expected NAME=TYPE,TYPE, not {token.value!r}.")
        cell_types.setdefault(name.strip(), []).extend(map(str.strip, values.split(",")))
    return cell_types


def parse_clusters(_: Any, tokens: Sequence[Token]) -> str | list[str] | None:
    """Return "auto", None for "none", or the column names, which commas may also separate."""
    names = [name for token in tokens for name in token.value.split(",")]
    if set(names) == {"auto"}:
        return "auto"
    return None if set(names) == {"none"} else names


def parse_count_or_auto(_: Any, tokens: Sequence[Token]) -> int | str:
    text = parse_single_value(str, tokens)
    if text != "auto" and not text.isdecimal():
        raise ValueError(f"Expected a non-negative integer or auto, not {text!r}.")
    return text if text == "auto" else int(text)


def parse_missing_codes(_: Any, tokens: Sequence[Token]) -> list[str] | dict[str, list[str]]:
    """Parse codes for all columns (`-9 999`) or by column (`age=-9,999`)."""
    if not any("=" in token.value for token in tokens):
        return [code for token in tokens for code in token.value.split(",") if code]
    codes_by_column: dict[str, list[str]] = {}
    for token in tokens:
        column, separator, codes = token.value.rpartition("=")
        if not separator:
            raise ValueError(f"Other codes name their column, so write COLUMN={token.value} too.")
        codes_by_column.setdefault(column, []).extend(filter(None, codes.split(",")))
    return codes_by_column


def parse_recodings(_: Any, tokens: Sequence[Token]) -> dict[str, dict[str, str]]:
    """Parse tokens of the form COHORT:OLD=NEW,OLD=NEW."""
    recodings: dict[str, dict[str, str]] = {}
    for token in tokens:
        cohort, separator, assignments = token.value.partition(":")
        pairs = [assignment.split("=") for assignment in assignments.split(",")]
        if not separator or any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"Expected COHORT:OLD=NEW,OLD=NEW, not {token.value!r}.")
        recodings.setdefault(cohort, {}).update((old.strip(), new.strip()) for old, new in pairs)
    return recodings


def parse_units(_: Any, tokens: Sequence[Token]) -> dict[str, float]:
    """Parse tokens of the form COHORT=NUMBER, where the number may be a fraction such as 1/12."""
    units = {}
    for token in tokens:
        cohort, _, number = token.value.rpartition("=")
        try:
            units[cohort] = float(Fraction(number))
        except (ValueError, ZeroDivisionError):
            raise ValueError(f"Expected COHORT=NUMBER, not {token.value!r}.") from None
    return units
