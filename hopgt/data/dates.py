"""Columns as dates and times."""

import re
import warnings
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from hopgt.data import cells

ISO = "ISO8601"
PARTS = ("", ": month", ": day", ": weekday", ": hour")  # The first is seconds since 1970.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_LOOKS_TEMPORAL = (
    rf"(?i)^\d{{1,4}}([-/.]\d\d?[-/.]\d|-\d\d$|:\d\d)|\d.*{_MONTH}.*\d|{_MONTH}.*\d{{4}}"
)
FULL_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\w{1,3}[-/.]\d{4}|\d\d?/\d\d?/\d\d)"
_CLOCKS = "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"
_ORDERS = ("%d", "%m"), ("%m", "%d")
_DAYS = [
    *(mark.join([*day, year]) for day, mark, year in product(_ORDERS, "/.-", ("%Y", "%y"))),
    *("%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %Y", "%B %Y"),
]
_FORMATS = [*_DAYS, *(f"{day} {clock}" for day in _DAYS for clock in _CLOCKS), *_CLOCKS]


def parse_dates(distinct: pa.Array, form: str) -> np.ndarray:
    """Seconds since 1970, in UTC where a zone is given. NaN where a text is not in that form."""
    import pandas  # It takes a while to load, and most tables have no dates.

    found = pandas.to_datetime(distinct.to_pandas(), format=form, errors="coerce", utc=True)
    # pandas reads "now" and "today" under any form.
    seconds = np.where(
        cells.matches(distinct, "^(now|today)$"), np.nan, seconds_of(pa.array(found))
    )
    return seconds % 86400 if form in _CLOCKS else seconds  # As Parquet has a time of day.


def is_form(form: str) -> bool:
    try:
        parse_dates(pa.array(["0"]), form)
    except (ValueError, re.error):
        return False
    return form == ISO or "%" in form


def look_temporal(distinct: pa.Array) -> bool:
    sample = distinct[:: max(1, len(distinct) // 20)]
    return bool(len(sample) and cells.matches(sample, _LOOKS_TEMPORAL).mean() >= 0.5)


def readings(distinct: pa.Array) -> dict[str, np.ndarray]:
    """The values under each form that reads the most texts, if that is nine in ten."""
    from pandas.tseries.api import guess_datetime_format

    sample = distinct[:: max(1, len(distinct) // 5)]

    def fits(form: str | None) -> Any:
        return form and np.isfinite(parse_dates(sample, form)).mean() >= 0.5

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns of the doubt that the caller settles.
        forms = [ISO] if fits(ISO) else [*filter(fits, _FORMATS)]
        if not forms:
            guesses = (guess_datetime_format(sample[0].as_py(), first) for first in (True, False))
            # Nobody writes the year, the day and then the month.
            forms = [form for form in guesses if fits(form) and not re.match("%Y.?%d", form)]
    found = {form: parse_dates(distinct, form) for form in forms}
    for form, values in [*found.items()]:
        # 24/01/31 may start with its year. It is in doubt if that brings the dates closer together.
        if (other := re.sub(r"^%d(.)%m(.)%y", r"%y\1%m\2%d", form)) != form:
            year_first = parse_dates(distinct, other)
            if _span(year_first) < _span(values):
                found[other] = year_first
    most = max((np.isfinite(values).sum() for values in found.values()), default=0)
    enough = max(most, 0.9 * len(distinct) - 1, 1)
    return {form: values for form, values in found.items() if np.isfinite(values).sum() >= enough}


def _span(seconds: np.ndarray) -> float:
    return float(np.fmax.reduce(seconds) - np.fmin.reduce(seconds))


def seconds_of(column: pa.ChunkedArray) -> np.ndarray:
    """Of Parquet's dates, times, timestamps and durations."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
    ticks = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return np.asarray(ticks.cast(pa.float64(), safe=False)) / per_second


def with_calendar(seconds: np.ndarray) -> list[np.ndarray]:
    """A column for each of `PARTS`. Monday is 0."""
    days = np.floor(np.nan_to_num(seconds) / 86400)
    date = days.astype("datetime64[D]")
    month = date.astype("datetime64[M]")
    parts = month.astype(int) % 12 + 1, (date - month).astype(int) + 1, (days + 3) % 7
    gaps = np.where(np.isnan(seconds), np.nan, 0)
    return [seconds, *(part + gaps for part in parts), seconds / 3600 - days * 24]
