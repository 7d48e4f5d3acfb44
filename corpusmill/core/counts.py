"""Counts that add up: rows read = rows kept + rows dropped, by reason."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

MAX_LISTED = 1000  # entries of one list, so that metrics stay small enough for git


@dataclass
class Tally:
    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)  # outside the sum: skipped files, repairs
    listed: dict[str, list[str]] = field(default_factory=dict)

    def drop(self, reason: str, count: int = 1) -> None:
        self.dropped[reason] += int(count)

    def note(self, event: str, count: int = 1) -> None:
        self.noted[event] += int(count)

    def name(self, kind: str, entry: str) -> None:
        """List one thing by name, such as a bad row's file and line."""
        entries = self.listed.setdefault(kind, [])
        if len(entries) < MAX_LISTED:
            entries.append(entry)

    def add(self, other: "Tally") -> None:
        self.read += other.read
        self.kept += other.kept
        self.dropped.update(other.dropped)
        self.noted.update(other.noted)
        for kind, entries in other.listed.items():
            for entry in entries:
                self.name(kind, entry)

    def as_metrics(self) -> dict[str, Any]:
        """`{"read", "kept", "dropped": {reason: count}}`, with `noted` and `listed` where there are any."""
        if self.read != self.kept + self.dropped.total():
            raise RuntimeError(f"rows went missing: {self}")
        extras = {"noted": dict(sorted((+self.noted).items())), "listed": dict(sorted(self.listed.items()))}
        counts = {"read": self.read, "kept": self.kept, "dropped": dict(sorted((+self.dropped).items()))}
        return counts | {key: value for key, value in extras.items() if value}
