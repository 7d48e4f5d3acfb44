"""Estimate each source by running its real step on a sample, in a scratch folder."""

import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.chat.cleaning import chats_in
from corpusmill.chat.rendering import chat_template_for
from corpusmill.chat.roles import chat_writer
from corpusmill.core import layout
from corpusmill.core.arrays import Flags, Ids, earlier_copies, text_hashes, to_arrow, to_flags
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Snapshot, in_memory, open_snapshot, open_source
from corpusmill.curate.filters import score_like
from corpusmill.curate.ranking import BYTES_A_TOKEN, read_ranking, write_ranking
from corpusmill.curate.rules import curate
from corpusmill.curate.script import run_script
from corpusmill.curate.select import selected_flags
from corpusmill.matching.held_out import NOTHING_HELD_OUT
from corpusmill.matching.passages import as_reference
from corpusmill.matching.sampling import AUTO_MOST, AUTO_ONE_IN
from corpusmill.mix.budget import write_head
from corpusmill.mix.count import sizes_of
from corpusmill.mix.plan import budget_of, largest_budget, overall_shares, unit_of
from corpusmill.plan.samples import Amount, Sample, blend, new_folder, sample_of_built, stored
from corpusmill.project.dvc_yaml import outputs_of_user
from corpusmill.readers import demo
from corpusmill.readers.local import ingest
from corpusmill.readers.sample import snapshot_sample
from corpusmill.settings.base import OUR_TOKENIZER
from corpusmill.settings.inputs import HubSource, LocalSource, ReadSettings, RemoteSource
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.params import Params
from corpusmill.settings.selected import SelectedSource
from corpusmill.settings.sources import CuratedSource, CustomSource
from corpusmill.settings.stand_ins import waiting_sources
from corpusmill.settings.tokenizers import TokenizerSettings
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer
from corpusmill.tokens.train import count_words, learn_merges, save_tokenizer

# Of one source: the stored bytes that are read, and the text that is kept. Many sources get less each.
READ_BYTES, SAMPLE_BYTES = 16 << 20, 4 << 20
_FULL_SIZE_SOURCES, _LEAST_PART = 8, 1 / 8
# Relative errors: of a size from a part of the files, of a tokenizer from a sample, and of a mere guess.
_PART_ERROR, _TRIAL_ERROR, _GUESS_ERROR = 0.15, 0.08, 1.0
_ROUNDING = 0.005  # of a budget, by which a mix may run over it and a selection fall short
_UNPICKABLE = 0.1  # the share of a pool's passages that may be copies, or like the examples


@dataclass(frozen=True)
class Budget:
    """What a setting asks for, and the most that it could."""

    setting: str
    asked: int
    fits: Amount
    unit: str
    remedy: str = "give it more text"


class Unknown(CorpusmillError):
    """The reason why a source can't be estimated, though its build may succeed."""


@dataclass
class Estimator:
    """The samples of a project's sources, each made when it is first asked for, and what they showed."""

    params: Params
    stale: Mapping[str, str]  # by the output's name
    scratch: Path
    budgets: list[Budget] = field(default_factory=list)
    mixes: dict[str, dict[str, float]] = field(default_factory=dict)  # the passes over each source
    seconds: dict[str, float] = field(default_factory=dict)  # of the steps that were timed, by source

    def __post_init__(self) -> None:
        part = min(1, max(_LEAST_PART, _FULL_SIZE_SOURCES / max(1, len(self.params.sources.inputs()))))
        self._read_bytes, self._sample_bytes = int(READ_BYTES * part), int(SAMPLE_BYTES * part)
        self._samples: dict[str, Sample | CorpusmillError] = {}
        self._sizes: dict[tuple[Path, Path, str | None], Ids] = {}
        self.tokenizer = cache(self._tokenizer)

    def sample(self, source: str | Sequence[str]) -> Sample:
        """Return the sample of a source or of a list, or raise what kept it from being made."""
        if (name := layout.source_name(source)) not in self._samples:
            try:
                self._samples[name] = self._made(name)
            except CorpusmillError as error:
                self._samples[name] = error
        if isinstance(found := self._samples[name], CorpusmillError):
            raise found
        return found

    def sizes(self, sample: Sample, path: str | None, template: str | None = "auto") -> Ids:
        """Count each sampled document's tokens as shards hold them, or with no tokenizer its bytes."""
        if path is None:
            return sample.lengths
        if not (tokenizer := self.tokenizer(Path(path))[0]):
            return sample.lengths // BYTES_A_TOKEN + 1
        if (key := (sample.snapshot.pieces[0].path, Path(path), template)) not in self._sizes:
            chats = chat_writer(template, tokenizer, [sample.snapshot], "a sample")
            self._sizes[key] = sizes_of(sample.table, tokenizer, chats)
        return self._sizes[key]

    def tokens(self, sample: Sample, path: str | None, template: str | None = "auto") -> Amount:
        """Estimate a source's tokens, or with no tokenizer its bytes."""
        if path and (count := sample.counted.get(Path(path))):
            return count
        total = sample.total(self.sizes(sample, path, template))
        return total.widened(self.tokenizer(Path(path))[1] if path else 0)

    def _made(self, name: str) -> Sample:
        if len(names := layout.source_names(name)) > 1:
            return self._blend([(each, each.text_bytes) for each in map(self.sample, names)])
        settings = self.params.sources.named(name)
        if f"raw/{name}" not in self.stale:
            sample = self._built(name)
        elif isinstance(settings, ReadSettings):
            sample = self._read(name, settings)
        elif isinstance(settings, MixedSource):
            sample = self._mixed(name, settings)
        elif isinstance(settings, SelectedSource):
            sample = self._selected(name, settings)
        elif isinstance(settings, CuratedSource | CustomSource):
            sample = self._cleaned(name, settings)
        else:
            raise Unknown(f"{name} is of a kind that is not sampled.")
        count = self.params.held_out.get(name, 0)
        if isinstance(count, int) and count and "held_out" in self.stale:
            self.budgets.append(
                Budget(f"held_out.{name}", count, sample.amount(sample.documents), "documents")
            )
        held = min(AUTO_MOST, sample.documents / AUTO_ONE_IN) if count == "auto" else count
        return replace(sample, held=1 if held is None else min(1, sample.held + held / sample.documents))

    def _blend(self, parts: Sequence[tuple[Sample, float]]) -> Sample:
        return blend(parts, self._sample_bytes, self.scratch)

    def _built(self, name: str) -> Sample:
        source, settings = open_source(name), self.params.sources.named(name)
        sample, manifest = sample_of_built(source, self._sample_bytes, self.scratch), source.manifest
        if isinstance(settings, MixedSource):
            self.mixes[name] = {each: about["passes"] for each, about in manifest["sources"].items()}
        if isinstance(settings, MixedSource | SelectedSource) and settings.tokenizer:
            return replace(sample, counted={Path(settings.tokenizer): sample.amount(manifest["tokens"])})
        if isinstance(settings, CuratedSource | CustomSource):
            parents = list(map(self.sample, layout.source_names(settings.source)))
            held = sum(each.held * each.documents for each in parents)
            return replace(sample, held=held / sum(each.documents for each in parents))
        return sample

    def _read(self, name: str, settings: ReadSettings) -> Sample:
        folder, budget = new_folder(self.scratch), settings.max_documents
        write = partial(snapshot_sample, self._read_bytes, self._sample_bytes)
        read = self._reader(name, settings)
        part = read(folder, keep_rejected=self.params.feeds_kto(name), write=write)["read_part"]
        scale, error = 1 / (part["share"] or 1), 0 if part["share"] in (None, 1) else _PART_ERROR
        sample = Sample(open_snapshot(folder), scale * part["documents"], scale * part["text_bytes"], error)
        if budget and part["share"]:  # Otherwise the reading has met it.
            fits = sample.amount(sample.documents)
            fits = replace(fits, least=max(fits.least, part["documents"]))
            self.budgets.append(Budget(f"{settings.key}.max_documents", budget, fits, "documents"))
        if budget and budget < sample.documents:
            sample = replace(sample.scaled(budget / sample.documents), error=_PART_ERROR)
        self.seconds[name] = part["seconds"] * sample.text_bytes / part["text_bytes"]
        return sample

    def _reader(self, name: str, settings: ReadSettings) -> Callable[..., dict[str, Any]]:
        """Return the function that the source's stage calls. Remote readers are slow to import."""
        if isinstance(settings, HubSource):
            from corpusmill.hub.cache import recorded_commit
            from corpusmill.hub.fetch import fetch

            commit = recorded_commit(settings.dataset, settings.revision, repo_type="dataset")
            return partial(fetch, settings, commit=commit)
        if isinstance(settings, RemoteSource):
            from corpusmill.readers.remote import download

            record = new_folder(self.scratch)  # The stage adds to its record, so it gets a copy.
            with suppress(FileNotFoundError):
                shutil.copyfile(layout.listing_path(name), record)
            return partial(download, settings, record=record)
        assert isinstance(settings, LocalSource)
        demos = {layout.DEMO_SPEECHES: demo.speeches, layout.DEMO_CHATS: demo.dialogues}
        for path in (path for path, _ in settings.each_path() if not path.exists()):
            if path in demos:
                demo.write_rows(written := new_folder(self.scratch).with_name(path.name), demos[path]())
                return partial(ingest, settings.model_copy(update={"path": str(written)}))
            if path.is_relative_to(layout.DATA) or any(map(path.is_relative_to, outputs_of_user())):
                raise Unknown(f"{settings.key} reads {path.as_posix()}, which is not here yet.")
        return partial(ingest, settings)

    def _cleaned(self, name: str, settings: CuratedSource | CustomSource) -> Sample:
        sample = self.sample(settings.source)
        step: Callable[[Path, Snapshot], object]
        if isinstance(settings, CuratedSource):
            references = [
                as_reference(replace(self.sample(each).snapshot, name=each), self.params)
                for each in settings.decontaminate
            ]
            step = partial(curate, settings=settings, references=references)
            if sample.rate < 1 and (settings.dedup or settings.dedup_lines or settings.dedup_by == "prompt"):
                sample = replace(sample, hides_copies=True)
        else:
            step = partial(run_script, settings=settings)
        fixed = 0.0
        # The second run on one document costs what any run does.
        for _ in range(2 if sample.rate < 1 else 0):
            start = time.process_time()
            with suppress(CorpusmillError):
                step(new_folder(self.scratch), sample.snapshot.head(1))
            fixed = time.process_time() - start
        folder, start = new_folder(self.scratch), time.process_time()
        try:
            step(folder, sample.snapshot)
        except CorpusmillError as error:
            if sample.rate < 1 and "gave no documents" in str(error):
                raise Unknown(
                    f"{settings.key} kept none of {len(sample.snapshot):,} sampled documents."
                ) from None
            raise
        self.seconds[name] = fixed + max(0, time.process_time() - start - fixed) / sample.rate
        return sample.after(open_snapshot(folder))

    def _selected(self, name: str, settings: SelectedSource) -> Sample:
        pool, budget = self.sample(settings.source), settings.tokens
        if settings.by:
            if not (is_chat := to_flags(chats_in(pool.table)[0]["turns"].is_valid())).any():
                raise Unknown(f"{settings.key}.by judges chats, and a sample of its source has none.")
            pool = self._part(pool, is_chat)
        try:
            picked = self._picked(pool, settings)
        except CorpusmillError as error:
            if pool.rate == 1 and all(self.sample(each).rate == 1 for each in settings.targets):
                raise
            raise Unknown(f"On a sample: {error}") from None
        if settings.count and settings.min_score is None:
            fits = pool.amount(pool.documents * (1 - pool.held))
            fits = replace(fits, least=fits.least * (1 - _UNPICKABLE))
            self.budgets.append(Budget(f"{settings.key}.count", settings.count, fits, "documents"))
            return replace(picked.scaled(settings.count / picked.documents), held=0)
        if not (budget and settings.tokenizer):
            return replace(picked.scaled(1 - pool.held), held=0)
        template = self.params.template_of_mix(name)
        fits = self.tokens(self._distinct([pool])[0], settings.tokenizer, template) * (1 - pool.held)
        fits = replace(fits, least=fits.least * (1 - _UNPICKABLE))
        self.budgets.append(Budget(f"{settings.key}.tokens", budget, fits, "tokens"))
        picked = picked.scaled(budget / self.tokens(picked, settings.tokenizer, template).likely)
        counted = {Path(settings.tokenizer): Amount(budget, budget * (1 - _ROUNDING), budget)}
        return Sample(picked.snapshot, picked.documents, picked.text_bytes, _PART_ERROR, counted=counted)

    def _picked(self, pool: Sample, settings: SelectedSource) -> Sample:
        """Select from the sample. A published model is too slow for that, so any documents stand in."""
        likes = {each: self.sample(each).snapshot for each in settings.targets}
        share = min(1, max(0.1, BYTES_A_TOKEN * (settings.tokens or 0) / pool.text_bytes))
        if settings.ranks_passages:
            size, scores, folder = int(share * pool.lengths.sum()), *map(new_folder, [self.scratch] * 2)
            scaled = settings.model_copy(update={"tokens": max(1, size // BYTES_A_TOKEN)})
            write_ranking(scores, pool.snapshot, likes, scaled, NOTHING_HELD_OUT)
            ranking = read_ranking(scores, pool.snapshot, scaled, NOTHING_HELD_OUT)
            write_head(folder, pool.snapshot, ranking, size, scaled)
            return pool.after(open_snapshot(folder))
        keep = share if settings.tokens else settings.keep
        keep = min(1, settings.count / pool.documents) if settings.count else keep
        if likes:
            grades, _ = score_like(pool.snapshot, in_memory("", []), likes, settings, NOTHING_HELD_OUT)
            flags = selected_flags(grades, keep=keep, min_score=settings.min_score)
        else:
            flags = selected_flags(text_hashes(pool.table["text"]).astype(float), keep=keep or 0.5)
        if not flags.any():
            raise Unknown(f"{settings.key}.min_score let no document of a sample through.")
        picked = self._part(pool, flags)
        is_guess = not likes or settings.min_score is not None  # Scores depend on the amount of examples.
        return replace(picked, error=picked.error + (_GUESS_ERROR if is_guess else _PART_ERROR))

    def _distinct(self, samples: Sequence[Sample], *, near: bool = False) -> list[Sample]:
        """Drop the exact copies within and across samples. The first stays."""
        hashes = np.concatenate([text_hashes(each.table["text"]) for each in samples])
        ends, distinct = np.cumsum([len(each.snapshot) for each in samples]), []
        for sample, is_new in zip(samples, np.split(earlier_copies(hashes) == 0, ends[:-1]), strict=True):
            if near or sample.error or not is_new.any():
                sample = replace(sample, hides_copies=True)
            distinct.append(self._part(sample, is_new) if 0 < is_new.mean() < 1 else sample)
        return distinct

    def _part(self, sample: Sample, flags: Flags) -> Sample:
        return sample.after(stored(sample.table.take(to_arrow(np.flatnonzero(flags))), self.scratch))

    def _mixed(self, name: str, settings: MixedSource) -> Sample:
        shares, template = overall_shares(settings), self.params.template_of_mix(name)
        # Of two copies, the one in the smaller source stays.
        parts = {each: self.sample(each) for each in sorted(shares, key=lambda n: self.sample(n).text_bytes)}
        if settings.dedup:
            distinct = self._distinct(list(parts.values()), near=settings.dedup == "near")
            parts = dict(zip(parts, distinct, strict=True))
        has = {}
        for each, part in parts.items():
            has[each] = self.tokens(part, settings.tokenizer, template) * (1 - part.held)
            if not has[each].likely:
                raise CorpusmillError(
                    f"params.yaml: {settings.key} has nothing left to take from {each}. "
                    "Remove it from the mix, or hold less of it out."
                )
        totals = [{each: round(vars(has[each])[bound]) for each in has} for bound in vars(has[each])]
        size = Amount(*(float(largest_budget(each, settings)) for each in totals))
        budget = budget_of(settings)
        passes = {
            each: float(share) * (budget or size.likely) / has[each].likely for each, share in shares.items()
        }
        self.mixes[name] = passes
        if budget:
            unit, fits = unit_of(settings), size * settings.max_repeats
            remedy = f"raise max_repeats. {max(passes, key=passes.__getitem__)} runs out first"
            self.budgets.append(Budget(f"{settings.key}.{unit}", budget, fits, unit, remedy))
            size = Amount(budget, budget, budget * (1 + _ROUNDING))
        mix = self._blend(
            [(part, part.text_bytes * (1 - part.held) * passes[each]) for each, part in parts.items()]
        )
        counted = {Path(settings.tokenizer): size} if settings.tokenizer else {}
        error = size.most / size.likely - 1 + _TRIAL_ERROR * bool(counted)
        hides_copies = mix.hides_copies and not budget
        return replace(mix, error=error, hides_copies=hides_copies, held=0, counted=counted)

    def _tokenizer(self, path: Path) -> tuple[Tokenizer | None, float]:
        """Return a tokenizer or its stand-in, if there is either, and the relative error of its counts."""
        ours, error = self.params.tokenizer, 0.0
        if ours and path.is_relative_to(OUR_TOKENIZER) and "tokenizer" in self.stale:
            path = layout.frozen_path("tokenizer") if ours.frozen else new_folder(self.scratch)
            error = 0 if ours.frozen else self._train(ours, path)
        for name, published in self.params.pretrained.items():
            if path.is_relative_to(layout.pretrained_path(name)) and f"pretrained/{name}" in self.stale:
                from corpusmill.hub.cache import recorded_commit
                from corpusmill.hub.models import download_tokenizer

                commit = recorded_commit(published.repo, published.revision, repo_type="model")
                download_tokenizer(published, path := new_folder(self.scratch), commit=commit)
        return (load_tokenizer(path), error) if path.exists() else (None, _GUESS_ERROR)

    def _train(self, settings: TokenizerSettings, folder: Path) -> float:
        """Train the project's tokenizer on a sample, and return the relative error of its counts."""
        sample = self.tokenizer_text(settings.source)
        # A sample fits its own tokenizer too well. With half of it unseen, the errors nearly cancel.
        step = 1 if sample.rate > 0.5 else 2
        text = in_memory("sample", [sample.table.take(to_arrow(np.arange(0, len(sample.snapshot), step)))])
        words, trial = count_words(text, settings.model_copy(update={"documents": None}))
        merges = learn_merges(words, trial, must_fill=False)
        save_tokenizer(folder, merges, trial, chat_template_for(trial.special_tokens))
        shortfall = min(SAMPLE_BYTES, sample.text_bytes) / int(sample.lengths.sum())
        return _TRIAL_ERROR * math.sqrt(max(1, shortfall))

    def tokenizer_text(self, source: str | Sequence[str]) -> Sample:
        """Sample the tokenizer's text. A mix that waits for it goes by bytes, and other steps are skipped."""
        waiting, names = waiting_sources(self.params), layout.source_names(source)
        if not waiting.keys() & names:
            return self.sample(source)
        if len(names) > 1:
            return self._blend([(each, each.text_bytes) for each in map(self.tokenizer_text, names)])
        if not isinstance(step := waiting[names[0]], MixedSource):
            return self.tokenizer_text(vars(step)["source"])
        parts = {name: self.tokenizer_text(name) for name in overall_shares(step)}
        total = largest_budget({name: round(each.text_bytes) for name, each in parts.items()}, step)
        sizes = [(parts[name], float(total * share)) for name, share in overall_shares(step).items()]
        return blend(sizes, self._sample_bytes, self.scratch, fill=True)
