"""Dates and durations, which the graph has as seconds since 1970 and as seconds. A gap is NaN."""

import datetime
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxloom.converting.features import DATE, DURATION, Column
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT64, Matrix, where

_DAY = 86400
# Days are counted from 1 March of the year 0, so that a leap day ends its year, its century and its 400 years.
_DAYS_BEFORE_1970 = 719468
_ERA, _CENTURY, _FOUR_YEARS = 146097, 36524, 1461
_THURSDAY = 3


def is_time(value: Any) -> bool:
    return isinstance(value, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64)


def seconds_of(column: Column) -> Matrix:
    return column._replace(kind=None).alone()


def time_ufunc(ufunc: np.ufunc, operands: Sequence[Any], compute: Callable[..., Matrix]) -> Column:
    """For operands of one column each. NumPy says whether the result is a date, a duration or a number."""
    has_dates = any(isinstance(x, Column) and x.kind == DATE for x in operands)
    values, examples = zip(*(_in_seconds(x, has_dates) for x in operands), strict=True)
    kind = ufunc(*examples).dtype.kind
    return Column(compute(ufunc, values), 0, kind={"M": DATE, "m": DURATION}.get(kind))


def _in_seconds(operand: Any, has_dates: bool) -> tuple[Any, Any]:
    """Also gives a NumPy value of its kind. pandas takes text beside dates for a date."""
    if isinstance(operand, Column):
        return seconds_of(operand), np.ones(1, operand.kind if operand.is_time else FLOAT64)
    if isinstance(operand, datetime.timedelta | np.timedelta64):
        duration = np.timedelta64(operand, "us")
        return float(duration / np.timedelta64(1, "s")), duration
    if is_time(operand) or (has_dates and isinstance(operand, str)):
        date = np.datetime64(operand, "us")
        return float((date - np.datetime64(0, "s")) / np.timedelta64(1, "s")), date
    return operand, operand


def _over(x: Matrix, divisor: int) -> Matrix:
    return (x / divisor).op("Floor")


def _modulo(x: Matrix, divisor: int) -> Matrix:
    return x - _over(x, divisor) * divisor


def _capped(x: Matrix, most: int) -> Matrix:
    return where(x > most, most, x)


class Calendar:
    """The parts of some dates, by pandas' names."""

    def __init__(self, seconds: Matrix) -> None:
        self._seconds, self.days = seconds, _over(seconds, _DAY)

    def part(self, name: str) -> Matrix:
        parts: dict[str, Callable[[], Matrix]] = {
            "year": lambda: self._year,
            "quarter": lambda: _over(self._month + 2, 3),
            "month": lambda: self._month,
            "day": lambda: self._day,
            "hour": lambda: _modulo(_over(self._seconds, 3600), 24),
            "minute": lambda: _modulo(_over(self._seconds, 60), 60),
            "second": lambda: _modulo(self._seconds.op("Floor"), 60),
            **dict.fromkeys(("dayofweek", "day_of_week", "weekday"), lambda: self._weekday),
            **dict.fromkeys(("dayofyear", "day_of_year"), lambda: self._day_of_year),
            "is_month_start": lambda: self._day.equals(1),
            "is_month_end": lambda: Calendar(self._seconds + _DAY).part("is_month_start"),
        }
        if name not in parts:
            raise UnreadableError(f"its function asks for the {name} of a date, which is not written")
        return parts[name]()

    def iso(self) -> dict[str, Matrix]:
        """A week belongs to the year of its Thursday."""
        thursday = Calendar((self.days - self._weekday + _THURSDAY) * _DAY)
        return {"year": thursday._year, "week": _over(thursday._day_of_year + 6, 7), "day": self._weekday + 1}

    def midnight(self) -> Matrix:
        return self.days * _DAY

    @cached_property
    def _from_march(self) -> tuple[Matrix, Matrix]:
        """The year that begins in March, and the days since then."""
        days = self.days + _DAYS_BEFORE_1970
        eras, days = _over(days, _ERA), _modulo(days, _ERA)
        centuries = _capped(_over(days, _CENTURY), 3)
        days = days - centuries * _CENTURY
        fours, days = _over(days, _FOUR_YEARS), _modulo(days, _FOUR_YEARS)
        years = _capped(_over(days, 365), 3)
        return eras * 400 + centuries * 100 + fours * 4 + years, days - years * 365

    @cached_property
    def _months_from_march(self) -> Matrix:
        # From March on, each five months have 153 days.
        return _over(self._from_march[1] * 5 + 2, 153)

    @cached_property
    def _year(self) -> Matrix:
        return self._from_march[0] + _over(self._months_from_march, 10)

    @cached_property
    def _month(self) -> Matrix:
        return _modulo(self._months_from_march + 2, 12) + 1

    @cached_property
    def _day(self) -> Matrix:
        return self._from_march[1] - _over(self._months_from_march * 153 + 2, 5) + 1

    @cached_property
    def _weekday(self) -> Matrix:
        return _modulo(self.days + _THURSDAY, 7)

    @cached_property
    def _day_of_year(self) -> Matrix:
        before = self._year - 1
        last_march = before * 365 + _over(before, 4) - _over(before, 100) + _over(before, 400)
        # 1 January is 306 days after 1 March.
        return self.days + _DAYS_BEFORE_1970 - last_march - 305
