"""Settings of `sources.hub` and `sources.local`."""

from corpusmill.project.settings.base import Amount, Count, Location, Section, Seed


class Shuffle(Section):
    seed: Seed = 42
    buffer: Count = 30000


class ReadSettings(Section):
    include: list[str] | None = None
    text_field: str | None = None
    max_documents: Count | None = None
    shuffle: Shuffle | None = None
    max_bad_rows: Amount = 0


class LocalSource(ReadSettings):
    path: Location


class HubSource(ReadSettings):
    dataset: str
    config: str | None = None
    split: str = "train"
    revision: str = "main"
