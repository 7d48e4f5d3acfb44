"""Give the tokenizer its text, with a stand-in for each source that waits for it.

settings/stand_ins.py says which those are, and what DVC watches for them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from corpusmill.core import layout
from corpusmill.core.snapshots import Snapshot, join_snapshots, open_snapshot, open_source
from corpusmill.core.turns import in_turns
from corpusmill.matching.held_out import load_scored
from corpusmill.matching.passages import as_reference
from corpusmill.settings.base import Kind
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.params import Params
from corpusmill.settings.selected import SelectedSource, scores_path
from corpusmill.settings.sources import CuratedSource, CustomSource
from corpusmill.settings.stand_ins import waiting_sources

MOST_BYTES = 10**9  # of the stand-in of a mix or a selection, which is a copy


@contextmanager
def tokenizer_text(source: str | Sequence[str], params: Params) -> Iterator[Snapshot]:
    """Open the tokenizer's source. Its stand-ins, if it needs any, last until the block ends."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        text = _StandIns(params, Path(scratch)).open(source)
        # The order matters only to a budget, and stored pieces let their counts of words be remembered.
        yield in_turns(text) if params.tokenizer and params.tokenizer.documents else text


class _StandIns:
    """The stand-ins of one run, each written when it is first opened."""

    def __init__(self, params: Params, scratch: Path) -> None:
        self._params, self._scratch, self._waiting = params, scratch, waiting_sources(params)

    def open(self, source: str | Sequence[str]) -> Snapshot:
        return join_snapshots([self._open_one(name) for name in layout.source_names(source)])

    def _open_one(self, name: str) -> Snapshot:
        if name not in self._waiting:
            return open_source(name)
        if not (folder := self._scratch / name).exists():
            self._write(folder, self._waiting[name])
        return open_snapshot(folder)

    def _write(self, folder: Path, settings: Kind) -> None:
        """Run one step. Each is imported here, since most tokenizers need none."""
        match settings:
            case MixedSource():
                self._write_mix(folder, settings)
            case SelectedSource(tokens=int(tokens)):
                from corpusmill.curate.ranking import BYTES_A_TOKEN, read_ranking
                from corpusmill.mix.budget import write_head

                source, scored = self.open(settings.source), load_scored(self._params)
                ranking = read_ranking(scores_path(folder.name), source, settings, scored)
                write_head(folder, source, ranking, min(BYTES_A_TOKEN * tokens, MOST_BYTES), settings)
            case CuratedSource():
                from corpusmill.curate.rules import curate

                references = [as_reference(self.open(name), self._params) for name in settings.decontaminate]
                curate(folder, self.open(settings.source), settings, references)
            case CustomSource():
                from corpusmill.curate.script import run_script

                run_script(folder, self.open(settings.source), settings)

    def _write_mix(self, folder: Path, settings: MixedSource) -> None:
        """Mix by shares of bytes, as much as needs no repeat."""
        from corpusmill.mix.plan import largest_budget, overall_shares
        from corpusmill.mix.write import write_mix

        sources = {name: self.open(name) for name in overall_shares(settings)}
        most = largest_budget({name: each.manifest["text_bytes"] for name, each in sources.items()}, settings)
        # Dropped copies may leave a source short of the limit, and then it is repeated.
        budget = {"bytes": MOST_BYTES if most > MOST_BYTES else None, "max_repeats": 1000}
        in_bytes = settings.model_copy(
            update={"tokenizer": None, "tokens": None, "compress": False, **budget}
        )
        write_mix(folder, sources, [], in_bytes, load_scored(self._params))
