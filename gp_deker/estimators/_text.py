"""What the text in a cell spells: a number, a date, a duration, or just a name."""

import contextlib
import datetime
import itertools
import math
from typing import Literal, NamedTuple

from dateutil import parser

Kind = Literal["number", "date", "duration", "level"]

_BOOLEANS = {"false": "0", "true": "1"}
_CURRENCIES = "$€£¥"
_LONGEST_DATE = 60
# With no day, only these years make 2020-05 a month. Others belong to codes such as 4711-05.
_YEARS_OF_MONTHS = range(1800, 2200)
# dateutil fills what a text leaves out from a default date. What is the same under both of these was in the text.
_DEFAULTS = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 2)
_MONTH_NAMES = parser.parserinfo()


class Meaning(NamedTuple):
    kind: Kind
    #: Durations are in seconds, and dates in seconds since 1970 in UTC. NaN if reading it would take a guess.
    value: float = math.nan


def read_text(text: str) -> Meaning:
    text = text.strip()
    # Python would read the code 1_10 as 110.
    if "_" not in text:
        with contextlib.suppress(ValueError):
            return Meaning("number", float(_BOOLEANS.get(text.lower(), text)))
    if len(text) > _LONGEST_DATE or not any(map(str.isdigit, text)):
        return Meaning("level")
    if not _is_decorated_number(text):
        return _read_time(text)
    # Two dots may also be those of a date.
    time = _read_time(text) if text.count(".") == 2 and "," not in text else Meaning("level")
    return time if time.kind == "date" else Meaning("number")


def seconds_since_1970(moment: datetime.datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()


def _is_decorated_number(text: str) -> bool:
    """With a currency, a short unit, or separators that depend on the country. "1. Yes" and "3+" are none."""
    *amount, unit = text.split()
    if amount and unit.isalpha() and len(unit) <= 3 and amount[-1][-1].isdigit():
        text = " ".join(amount)
    digits = "".join(text.split()).lstrip(f"-+−(<>{_CURRENCIES}").rstrip(f")%{_CURRENCIES}")
    return all(each.isdigit() or each in ".,'’" for each in digits)


def _read_time(text: str) -> Meaning:
    if text[4:5] == "-" and len(text) > len("2020-05"):
        # ISO 8601 is many times quicker to read. A week or another interval stands for its start.
        with contextlib.suppress(ValueError, OverflowError):
            return Meaning("date", seconds_since_1970(parser.isoparse(text.partition("/")[0])))
    runs = itertools.groupby(text.lower(), lambda each: (each.isdecimal(), each.isalpha()))
    match words := ["".join(run) for is_word, run in runs if any(is_word)]:
        case [year, "q", ("1" | "2" | "3" | "4") as quarter] | ["q", ("1" | "2" | "3" | "4") as quarter, year]:
            return _read_time(f"{year}-{3 * int(quarter) - 2:02d}")
        case [count, "day" | "days", *_] if count.isdecimal():
            return Meaning("duration")
        case [hours, minutes, *_] if text.startswith(f"{hours}:{minutes}") and (hours + minutes).isdecimal():
            return Meaning("duration" if len(minutes) == 2 else "level")
    return _read_date(text, words)


def _read_date(text: str, words: list[str]) -> Meaning:
    """It has a value if the year has four digits, and comes before the month or goes with the month's name."""
    is_named = any(map(_MONTH_NAMES.month, words))
    if not is_named and sum(map(str.isdecimal, words)) < 2:
        return Meaning("level")
    try:
        one, two = (parser.parse(text, default=each, ignoretz=True) for each in _DEFAULTS)
    except (ValueError, ArithmeticError):
        return Meaning("level")
    has_year, has_month, has_day = one.year == two.year, one.month == two.month, one.day == two.day
    has_whole_year = has_year and str(one.year) in words
    is_month = has_whole_year and one.year in _YEARS_OF_MONTHS
    if not (is_named or (has_year and has_month and (has_day or is_month))):
        return Meaning("level")
    is_in_order = [word.lstrip("0") for word in words[:2]] == [str(one.year), str(one.month)]
    # dateutil reads UTC+3 as three hours behind UTC, which few writers mean.
    has_named_offset = any(name + sign in text.upper() for name in ("UTC", "GMT") for sign in "+-")
    if has_whole_year and (is_named or is_in_order) and not has_named_offset:
        with contextlib.suppress(ValueError):
            return Meaning("date", seconds_since_1970(parser.parse(text, default=_DEFAULTS[0], tzinfos=_known_offset)))
    return Meaning("date")


def _known_offset(zone: str | None, offset: int | None) -> int | None:
    if zone is not None and offset is None:
        raise ValueError(f"Several time zones may be called {zone}.")
    return offset
