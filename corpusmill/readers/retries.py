"""Decide when a failed request is tried again, alike for the Hub, a bucket and a web server."""

import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from corpusmill.core.errors import CorpusmillError, warn

FIRST_WAIT = 0.5  # seconds; it doubles after each failure
_LONGEST_BACKOFF = 60
_LONGEST_WAIT = 900  # A server that asks for more gets an error, not a silent hang.
_SHORTEST_WARNED_WAIT = 4
_ATTEMPTS = 10
_ATTEMPTS_UNREACHED = 3  # While a server has never answered, the likely cause is its address or no network.
# The Hub's RateLimit header when no request remains, with the seconds until that changes.
_LIMIT_REACHED = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")


class Retries:
    """The pauses between the tries of one server's requests. Setting `finished` ends them."""

    def __init__(self, advice: str) -> None:
        self.advice, self.is_reached, self.finished = advice, False, threading.Event()

    def pause(self, attempt: int, place: str, problem: str, headers: Mapping[str, str]) -> None:
        """Wait for the next try, or give up. `headers` are those of the failed answer, if one came."""
        if (wait := _asked_wait(headers)) is None:
            wait = min(FIRST_WAIT * 2 ** (attempt - 1), _LONGEST_BACKOFF)
        if wait > _LONGEST_WAIT:
            raise CorpusmillError(
                f"{place} asks for a pause of {wait:.0f} s ({problem}). Run again after that."
            )
        if attempt >= (_ATTEMPTS if self.is_reached else _ATTEMPTS_UNREACHED):
            raise CorpusmillError(f"{place} can't be reached ({problem}, {attempt} tries). {self.advice}")
        if wait >= _SHORTEST_WARNED_WAIT and not self.finished.is_set():
            warn(f"{place} did not answer ({problem}). Trying again in {wait:.0f} s.")
        if self.finished.wait(wait):
            raise CorpusmillError(f"{place} is no longer needed.")


def may_pass(status: int) -> bool:
    """Tell whether another try could change an answer with this HTTP status."""
    return status in (408, 429) or status >= 500


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait, from Retry-After (seconds or a date) or the Hub's own RateLimit header."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    limit = _LIMIT_REACHED.search(headers.get("RateLimit", ""))
    return int(limit[1]) + 1 if limit else None
