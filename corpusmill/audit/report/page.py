"""Fill in the page. Every value is escaped, and the page's own policy forbids scripts and requests."""

from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from corpusmill.audit.report import charts
from corpusmill.audit.report.facts import Facts
from corpusmill.audit.report.funnels import funnel, held_out_drops
from corpusmill.audit.usage import piece_label
from corpusmill.core.errors import printable

# Each has a template of its name, which gives nothing if the project has nothing for it.
_SECTIONS = {
    "artifacts": "Artifacts",
    "comparisons": "Comparisons",
    "sources": "Sources",
    "cleaning": "Cleaning",
    "mixes": "Mixes",
    "held_out": "Held out",
    "lengths": "Lengths",
    "frequencies": "Token frequencies",
    "tokenizers": "Tokenizers",
    "overlap": "Overlap",
    "chats": "Chats",
    "samples": "Samples",
    "cite": "Citing",
}


def render(facts: Facts) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template runs once, so optimizing it costs more than it saves
    )
    filters: dict[str, Any] = {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "size": _size,
        "doubling_bars": charts.doubling_bars,
        "rank_plot": charts.rank_plot,
        "piece_label": piece_label,
    }
    environment.filters.update(filters)
    environment.globals |= vars(facts) | {
        "measured": [artifact for artifact in facts.artifacts.values() if artifact.usage],
        "ranked": facts.ranked(),
        "interval_axis": charts.interval_axis,
        "score_plot": charts.score_plot,
        "funnel": partial(funnel, facts),
        "held_out_drops": held_out_drops(facts),
    }
    environment.globals["parts"] = environment.get_template("parts.html").module
    bodies = {name: environment.get_template(f"{name}.html").render().strip() for name in _SECTIONS}
    sections = [(name, _SECTIONS[name], Markup(body)) for name, body in bodies.items() if body]
    return printable(environment.get_template("page.html").render(sections=sections)) + "\n"


def _size(count: int) -> str:
    """1234567 -> 1.2 MB"""
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"
