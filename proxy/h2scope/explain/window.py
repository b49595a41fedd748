"""The stretch of time that `--since` and `--until` ask for."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import Literal

import msgspec

from h2scope import events
from h2scope.config.errors import ConfigError
from h2scope.state.units import LATEST_TIME, format_duration, parse_duration

Part = Literal["before", "inside", "after"]

_MOMENT = re.compile(
    r"(?:(?:(?P<year>\d{4})[-/])?(?P<month>\d\d?)(?(year)[-/]|-)(?P<day>\d\d?)(?:t|\s+|$))?"
    r"(?:(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    r"\s*(?P<utc>z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?(?: utc)?)?)?",
    re.ASCII,
)
_FORMS = "2026-03-01T14:05:00Z, 14:05 (UTC), 14:05+02:00, or 10m for ten minutes before the input's end"
# `--since 23:50 --until 00:10` passes midnight, but `--since 14:10 --until 14:00` is a slip.
_LONGEST_NIGHT = 12 * 3600
_DAY = 86_400
# A log has whole microseconds, and a float holds them only nearly.
_ROUNDING = 4e-7


class Window(msgspec.Struct, kw_only=True):
    """As it is told. The times are by the account's clock, and a missing one leaves that end open."""

    since: str | None
    until: str | None
    # Of the whole input.
    first: str | None
    last: str | None
    summary: str


@dataclass(frozen=True)
class Stretch:
    """Unix seconds. Both ends belong to it."""

    since: float = -math.inf
    until: float = math.inf

    def part(self, at: float) -> Part:
        return "before" if at < self.since - _ROUNDING else "after" if at > self.until + _ROUNDING else "inside"

    def __contains__(self, at: float) -> bool:
        return self.part(at) == "inside"

    def shifted(self, seconds: float) -> "Stretch":
        return Stretch(self.since + seconds, self.until + seconds)


ALWAYS = Stretch()


@dataclass(frozen=True)
class _Bound:
    """One end as it was typed: a time that may lack its year or its whole date, or a time back from the end."""

    option: str
    text: str
    back: float | None = None
    clock: time = time(tzinfo=UTC)
    year: int | None = None
    month_and_day: tuple[int, int] | None = None
    has_zone: bool = True

    @property
    def is_daily(self) -> bool:
        return self.back is None and self.month_and_day is None

    def moments(self, first: float, last: float) -> list[float]:
        """What it can mean for an input of this span, in order."""
        if self.back is not None:
            return [last - self.back]
        days = [datetime.fromtimestamp(at, self.clock.tzinfo).date() for at in (first, last)]
        if self.month_and_day is None:
            days = [day + timedelta(step) for day in days for step in (-1, 0, 1)]
        else:
            years = [self.year] if self.year else range(days[1].year - 4, days[1].year + 5)
            days = [day for year in years if (day := _date(year, *self.month_and_day))]
        return sorted({datetime.combine(day, self.clock).timestamp() for day in days})


class AskedWindow:
    """Raises `ConfigError`: at once if it can, and otherwise when the input's span is known."""

    def __init__(self, since: str | None, until: str | None) -> None:
        self._since = None if since is None else _parse("--since", since)
        self._until = None if until is None else _parse("--until", until)
        self._bounds = [bound for bound in (self._since, self._until) if bound]
        if all(bound.year for bound in self._bounds) or all(bound.back is not None for bound in self._bounds):
            self._stretch(0.0, 0.0)

    def within(self, first: float | None, last: float | None) -> tuple[Stretch, Window]:
        """Given the times of the input's first and last events, if it has any."""
        if first is None or last is None:
            summary = "The input has no event to set the window by."
            return ALWAYS, Window(since=None, until=None, first=None, last=None, summary=summary)
        stretch = self._stretch(first, last)
        since = f"from {_told(stretch.since)}" if self._since else "from the start"
        until = f"to {_told(stretch.until)}" if self._until else "to the end"
        remarks = [f"Window: {since} {until}.", f"The whole input runs from {_told(first)} to {_told(last)}."]
        if zoneless := [bound.text for bound in self._bounds if not bound.has_zone]:
            remarks.append(f"No zone was given for {' and '.join(zoneless)}, so UTC was used.")
        for bound in self._bounds:
            if bound.back is not None:
                remarks.append(f"{bound.option} counts {format_duration(bound.back)} back from the input's end.")
            elif sum(first <= at <= last for at in bound.moments(first, last)) > 1:
                remarks.append(f"The input holds {bound.text} more than once; give a date for another day.")
        return stretch, Window(
            since=_stamp(stretch.since) if self._since else None,
            until=_stamp(stretch.until) if self._until else None,
            first=_stamp(first),
            last=_stamp(last),
            summary=" ".join(remarks),
        )

    def _stretch(self, first: float, last: float) -> Stretch:
        """Of the days that it can mean, the latest that the input holds, or else the nearest."""
        since, until = self._since, self._until

        def nearness(start: float, end: float) -> tuple[float, float]:
            return max(0.0, first - end, start - last), -start

        def nearest(bound: _Bound) -> float:
            return min(bound.moments(first, last), key=lambda at: nearness(at, at))

        if not (since and until):
            return Stretch(nearest(since) if since else -math.inf, nearest(until) if until else math.inf)
        if since.is_daily:
            ends = until.moments(first, last)
            pairs = [(_last_before(nearest(since), end), end) for end in ends]
        elif until.is_daily:
            pairs = [(nearest(since), _first_after(nearest(until), nearest(since)))]
        else:
            pairs = []
        pairs = [(start, end) for start, end in pairs if end - start < _LONGEST_NIGHT or _is_one_day(start, end, since)]
        start, end = min(pairs, key=lambda pair: nearness(*pair), default=(nearest(since), nearest(until)))
        if not pairs and since.is_daily and until.is_daily:
            end = _last_before(end, start)
        if start > end:
            hint = " A duration counts back from the end, so --since takes the larger one." * (until.back is not None)
            times = f" ({_told(start)} and {_told(end)})" if last else ""
            raise ConfigError(f"--since {since.text} is later than --until {until.text}{times}.{hint}".rstrip("."))
        return Stretch(start, end)


def _last_before(daily: float, limit: float) -> float:
    """That time of day, on the day that puts it at the limit or just before."""
    return daily + _DAY * math.floor((limit - daily) / _DAY)


def _first_after(daily: float, limit: float) -> float:
    return daily + _DAY * math.ceil((limit - daily) / _DAY)


def _is_one_day(start: float, end: float, bound: _Bound) -> bool:
    return len({datetime.fromtimestamp(_in_range(at), bound.clock.tzinfo).date() for at in (start, end)}) == 1


def _parse(option: str, typed: str) -> _Bound:
    text = " ".join(typed.split())
    found = _MOMENT.fullmatch(text.lower()) if text else None
    try:
        if found is None:
            return _Bound(option, text, back=parse_duration(text.lower().removeprefix("-").removesuffix("ago")))
    except ValueError:
        raise ConfigError(f"{option} {typed!r} is not a time; write it like {_FORMS}") from None
    names = ("year", "month", "day", "hour", "minute", "second", "hours", "minutes")
    year, month, day, hour, minute, second, hours, minutes = (int(found[name] or 0) for name in names)
    fraction = found["fraction"] or ""
    # The account cuts its times to milliseconds. One that is copied from it must take in its own event.
    microsecond = int(fraction.ljust(6, "9" if option == "--until" and len(fraction) == 3 else "0")[:6])
    try:
        if hours > 14:
            raise ValueError("no zone is that far from UTC")
        zone = timezone(timedelta(hours=hours, minutes=minutes) * (-1 if found["sign"] == "-" else 1))
        clock = time(hour, minute, second, microsecond, zone)
        if found["month"]:
            date(year if found["year"] else 2000, month, day)
    except ValueError as error:
        raise ConfigError(f"{option} {typed!r} is not a time: {error}") from None
    month_and_day = (month, day) if found["month"] else None
    return _Bound(option, text, None, clock, year or None, month_and_day, bool(found["utc"] or found["sign"]))


def _date(year: int, month: int, day: int) -> date | None:
    try:
        return date(year, month, day)
    except ValueError:
        return None


def _in_range(at: float) -> float:
    return min(max(at, 0.0), LATEST_TIME)


def _stamp(at: float) -> str:
    return events.timestamp(_in_range(at))


def _told(at: float) -> str:
    return _stamp(at)[:23].replace("T", " ").removesuffix(".000") + " UTC"
