"""Parse dates that are written as text."""

import pandas as pd

from jaxtca.errors import InputError
from jaxtca.messages import format_name_list

_TIME = r"(?:[ T]\d{1,2}:\d\d.*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?"
_NAMED_MONTH = rf"(?:\d\d?[-/. ]*{_MONTH}|{_MONTH} \d\d?,?)[-/ ]*\d\d(?:\d\d)?"
_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH}){_TIME}"


def parse_dates(column: pd.Series) -> pd.Series | None:
    """Return a text column as dates, or None if most of its values are not dates."""
    text = column.dropna().astype(object)
    is_date = text.str.fullmatch(_DATE).astype(bool)
    if is_date.sum() <= len(text) / 2:
        return None

    def create_error(cause: str, rows: pd.Series) -> InputError:
        return InputError(
            f"{column.name!r} holds dates, but {cause} "
            f"{format_name_list(text[rows].unique(), 3)}. Write them as 2024-01-31, or write "
            f"C({column.name}) to make each a category."
        )

    has_short_year = is_date & ~text.str.contains(r"\d{4}")
    if has_short_year.any():
        raise create_error("the century is ambiguous in", has_short_year)

    year_last = text.str.fullmatch(_YEAR_LAST + _TIME).astype(bool)
    parts = text[year_last].str.extract(r"(\d+)\D(\d+)").astype(int)
    # Dates separated by full stops always have the day first.
    day_first = (parts[0] > 12).any() or text[year_last].str.match(r"\d+\.").any()
    month_first = (parts[1] > 12).any()
    if day_first == month_first and (parts[0] != parts[1]).any():
        raise create_error("the order of day and month is ambiguous in", year_last)

    dates = pd.concat(
        pd.to_datetime(text[rows], errors="coerce", format="mixed", dayfirst=is_day_first, utc=True)
        for rows, is_day_first in ((year_last, bool(day_first)), (is_date & ~year_last, False))
        if rows.any()
    ).reindex(text.index)
    if dates.isna().any():
        raise create_error("also", dates.isna())
    return dates.dt.tz_localize(None).reindex(column.index)
