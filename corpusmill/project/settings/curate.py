"""Settings of `sources.curated`."""

from typing import Literal

from corpusmill.project.settings.base import Name, Section


class CuratedSource(Section):
    source: Name
    dedup: Literal["exact", "near"] | None = None

    def sources_read(self) -> dict[str, str]:
        """Each setting that names another source, and that source."""
        return {"source": self.source}
