"""Settings of `probe`."""

from corpusmill.project.settings.base import Location, Name, Section


class ProbeSettings(Section):
    artifact: Location
    tokenizer: Location
    source: Name
