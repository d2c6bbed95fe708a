"""Normalize identities, cameras and tracks, and parse times, for every source of labels."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone

import numpy as np

from fastvehicle.utils.errors import UserError

# Matches -1, also as a float, with padding or with a Unicode minus sign.
_JUNK_LABEL = re.compile(r"\s*[-\u2212]0*1(?:[.,]0*)?(?:[eE]\+?0+)?\s*")
_LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")
SINGLE_VEHICLE_MESSAGE = (
    "has only one vehicle in its test gallery, so every model would score 100. Test on two or more"
)

TimeLike = float | str | date
TIME_FORMAT_HINT = "Write seconds, such as 12.5, or ISO 8601, such as 2024-05-01T08:30:00"
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# Unlike `fromisoformat`, this accepts a one-digit hour, the zone `UTC`, and a space before the zone.
_ISO_8601 = re.compile(
    r"(\d{4})-?(\d\d)-?(\d\d)(?:[T ]+(\d\d?):?(\d\d)(?::?(\d\d)([.,]\d+)?)?"
    r" ?(?P<zone>Z|UTC|([+-])(\d\d)(?::?([0-5]\d))?)?)?",
    re.IGNORECASE,
)


def find_junk_labels(identities: Iterable[str]) -> set[str]:
    """Return the spellings of -1 in `identities`. Such images are neither trained on nor scored."""
    return set(filter(_JUNK_LABEL.fullmatch, set(identities)))


def has_cameras(cameras: Iterable[str]) -> bool:
    """Return whether there are two or more cameras. With fewer, a query ignores only itself."""
    return len(set(cameras) - {""}) > 1


def normalize_identity(name: str) -> str:
    """Return the canonical form of an identity: NFKC, without padding, and `7` for `7.0`."""
    name = unicodedata.normalize("NFKC", name).strip()  # Also no-break spaces and wide letters.
    return name[:-2] if name.endswith(".0") and name[:-2].isdigit() else name


def normalize_camera(name: str) -> str:
    """Return the canonical form of a camera, which also equates `Cam1` and `cam01`."""
    return _LEADING_ZEROS.sub("", normalize_identity(name).lower())


def format_track_name(camera: str, track: str) -> str:
    """Return the name of a track in messages, which also identifies an unlabeled vehicle."""
    return f"track {track} of camera {camera}" if camera else f"track {track}"


_CANONICAL_FORMS = {
    "labels": normalize_identity,
    "cameras": normalize_camera,
    "tracks": normalize_identity,
}


def normalize_spellings(column_name: str, values: list[str]) -> list[str]:
    """Replace equivalent spellings in the column "labels", "cameras" or "tracks" by the most common.

    Returns `values` itself if each value has only one spelling.
    """
    counts = Counter(values)
    canonical = {value: _CANONICAL_FORMS[column_name](value) for value in counts}
    preferred_spellings: dict[str, str] = {}
    replacements = {}
    for value in sorted(counts, key=lambda value: (-counts[value], value != canonical[value])):
        preferred = preferred_spellings.setdefault(canonical[value], value)
        if preferred != value:
            replacements[value] = preferred
    return replace_labels(values, replacements)


def replace_labels(labels: list[str], replacements: dict[str, str]) -> list[str]:
    """Return `labels` with each key of `replacements` replaced by its value."""
    return [replacements.get(label, label) for label in labels] if replacements else labels


def parse_time(text: str) -> float:
    """Return `text` in seconds, or NaN for "". A date is Unix time, in UTC unless it has a zone.

    The local time zone is never used, so a file means the same everywhere.

    >>> parse_time("12.5"), parse_time("1970-01-01T01:01:00+01:00")
    (12.5, 60.0)
    """
    text = text.strip()
    if not text:
        return math.nan
    with suppress(ValueError):
        if _NUMBER.fullmatch(text):
            seconds = float(text.replace(",", "."))
            if math.isfinite(seconds):
                return seconds
        iso_match = _ISO_8601.fullmatch(text)
        if iso_match:
            *components, fraction, _, sign, hours, minutes = iso_match.groups("0")
            year, month, day, hour, minute, second = map(int, components)
            offset = timedelta(hours=int(sign + hours), minutes=int(sign + minutes))
            date_time = datetime(year, month, day, hour, minute, second, tzinfo=timezone(offset))
            return date_time.timestamp() + float(fraction.replace(",", "."))
    raise UserError(f"{text[:60]!r} is not a time. {TIME_FORMAT_HINT}.")


def convert_to_seconds(time: TimeLike) -> float:
    """Convert a number, a date or non-empty text to seconds. See `parse_time`."""
    seconds = parse_time(str(time))
    if math.isnan(seconds):
        raise UserError(f"A time is empty. {TIME_FORMAT_HINT}.")
    return seconds


def parse_times(times: Iterable[str]) -> np.ndarray:
    """Return (N,) float64 seconds, with NaN for an empty time. See `parse_time`."""
    times = list(times)
    seconds = {text: parse_time(text) for text in dict.fromkeys(times)}
    return np.fromiter(map(seconds.__getitem__, times), np.float64, len(times))


def shift_time(time: str, seconds: float) -> str:
    """Return `time` plus `seconds`, to the millisecond. A date with a zone is converted to UTC."""
    shifted_seconds = round(parse_time(time) + seconds, 3)
    has_zone = has_time_zone(time)
    if has_zone is None:
        return f"{shifted_seconds:.3f}"
    date_time = datetime(1970, 1, 1) + timedelta(seconds=shifted_seconds + 0.0005)
    text = date_time.isoformat(timespec="milliseconds")
    return f"{text}Z" if has_zone else text


def has_time_zone(text: str) -> bool | None:
    """Return whether the date in `text` has a time zone, or None if `text` is not a date."""
    text = text.strip()
    iso_match = None if _NUMBER.fullmatch(text) else _ISO_8601.fullmatch(text)
    return None if iso_match is None else iso_match["zone"] is not None
