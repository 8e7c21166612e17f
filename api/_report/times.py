"""Moments and durations as a report shows them."""

from datetime import UTC, datetime


def format_timestamp(unix_time: float) -> str:
    """A date and time in UTC, to the second."""
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_duration(seconds: float) -> str:
    """A duration to three significant digits, in the largest unit of which it has at least two."""
    if seconds >= 7200:
        amount, unit = seconds / 3600, "h"
    elif seconds >= 120:
        amount, unit = seconds / 60, "min"
    else:
        amount, unit = seconds, "s"
    # From 1,000 on, three significant digits would need an exponent.
    return f"{amount:.3g} {unit}" if amount < 999 else f"{amount:,.0f} {unit}"
