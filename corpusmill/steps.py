"""Offer the steps that the stage scripts are written in. Each import leads to the file that does the work.

A project keeps its own copies of the scripts, so they import steps from here, and the files are free to move.
"""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from corpusmill.artifacts.chat_sets import build_chat_set
    from corpusmill.artifacts.shards import write_shards
    from corpusmill.artifacts.stream_order import repeat_sources, shuffle_documents, shuffle_tokens
    from corpusmill.artifacts.streams import read_base, read_documents, save_stream
    from corpusmill.artifacts.token_files import read_windows
    from corpusmill.artifacts.validation import validation_chats, validation_text
    from corpusmill.artifacts.windows import encode_heads
    from corpusmill.ascii.bundle import write_bundle
    from corpusmill.ascii.learn import (
        bundle_metrics,
        count_tokens_and_pairs,
        fold_text,
        learn_letter_merges,
        pair_priors,
        token_priors,
    )
    from corpusmill.chat.encoder import chat_encoder
    from corpusmill.chat.rendering import chat_template_for
    from corpusmill.core.documents import Tally
    from corpusmill.core.errors import CorpusmillError
    from corpusmill.core.files import write_bytes
    from corpusmill.core.snapshots import open_source
    from corpusmill.core.turns import open_in_turns
    from corpusmill.curate.answer_scores import score_answers
    from corpusmill.curate.companion import scored_part
    from corpusmill.curate.filters import score_like, score_with_model
    from corpusmill.curate.ranking import write_ranking
    from corpusmill.curate.rules import curate
    from corpusmill.curate.script import run_script
    from corpusmill.curate.select import select, write_scores
    from corpusmill.evaluate.compare import compare_sources
    from corpusmill.evaluate.outcomes import plot_rows, write_plot
    from corpusmill.evaluate.probe import probe
    from corpusmill.hub.cache import record_commit, recorded_commit
    from corpusmill.hub.fetch import fetch
    from corpusmill.hub.models import download_tokenizer
    from corpusmill.inspect.report import coverage_csv, render
    from corpusmill.inspect.report_facts import gather
    from corpusmill.matching.held_out import load_held_out, load_scored
    from corpusmill.matching.passages import as_reference
    from corpusmill.matching.set_aside import write_held_out, write_set_aside
    from corpusmill.mix.budget import select_by_budget
    from corpusmill.mix.plan import overall_shares
    from corpusmill.mix.stand_ins import tokenizer_text
    from corpusmill.mix.write import write_mix
    from corpusmill.project.checks import ignore_rules, refuse_known_faults, remove_stale_records
    from corpusmill.project.sync import start_records
    from corpusmill.readers.demo import dialogues, speeches, write_rows
    from corpusmill.readers.local import ingest
    from corpusmill.readers.remote import download
    from corpusmill.settings.artifacts import CHAT_SETS
    from corpusmill.settings.scored import has_own_test_split
    from corpusmill.settings.selected import scores_path
    from corpusmill.tokens.tokenizer import load_tokenizer
    from corpusmill.tokens.train import (
        count_words,
        learn_merges,
        measure_tokenizer,
        save_tokenizer,
        start_baseline,
    )
else:

    def __getattr__(name: str) -> object:
        """Import one of the steps above on demand, since importing all would slow every stage down."""
        if name not in _modules():
            raise AttributeError(f"corpusmill.steps has no step {name!r}")
        return getattr(import_module(_modules()[name]), name)

    @cache
    def _modules() -> dict[str, str]:
        """Read from this file's import lines which module defines each step."""
        nodes = ast.walk(ast.parse(Path(__file__).read_bytes()))
        imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
        return {alias.name: node.module for node in imports for alias in node.names}
