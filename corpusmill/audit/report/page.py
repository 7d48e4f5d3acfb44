"""Fill in the page. Every value is escaped, and the page's own policy forbids scripts and requests."""

from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from corpusmill.audit.report import charts
from corpusmill.audit.report.facts import Facts
from corpusmill.audit.report.funnels import funnel
from corpusmill.audit.usage import piece_label
from corpusmill.core.errors import printable
from corpusmill.project import layout


def render(facts: Facts) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "size": _size,
        "doubling_bars": charts.doubling_bars,
        "piece_label": piece_label,
        "portable": lambda path: layout.portable(Path(path)),
    }
    environment.filters.update(filters)
    page = environment.get_template("page.html").render(
        vars(facts), funnel=partial(funnel, facts), plot=charts.rank_plot(facts.ranked())
    )
    return printable(page) + "\n"


def _size(count: int) -> str:
    """1234567 -> 1.2 MB"""
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"
