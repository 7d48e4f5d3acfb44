"""The main text of saved pages beside trafilatura's on the same cores: word F1, code and time."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from html import unescape
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq

from benchmarks.harness import peer, project, report, stage
from benchmarks.inputs import Inputs
from benchmarks.steps import report_fact
from corpusmill.core.parallel import worker_count
from corpusmill.core.snapshots import open_snapshot

Texts = dict[tuple[str, int], str]  # by file name and row, from 1

# Patterns find the code and the formulas, so that the measure shares nothing with the extractor.
_UNSEEN = re.compile(r"<!--.*?-->|<(script|style|template|button)\b(?![^>]*math/tex).*?</\1>", re.S | re.I)
_CODE = re.compile(r"<pre\b[^>]*>(.*?)</pre>", re.S | re.I)
_LINE_END = re.compile(r"<br\b[^>]*>|</div>", re.I)
_TAG = re.compile(r"""</?[a-zA-Z](?:"[^"]*"|'[^']*'|[^>])*>""")
_FORMULA = re.compile(
    r"""<annotation[^>]*x-tex[^>]*>([^<]+)|<script[^>]*math/tex[^>]*>(.+?)</script>"""
    r"""|<img(?=[^>]*class="(?:latex|tex|math)\b)[^>]*alt="([^"]+)|\\\(([^<>]+?)\\\)|\\\[([^<>]+?)\\\]""",
    re.S,
)


def run(inputs: Inputs) -> None:
    if inputs.pages is None:
        report_fact("Main text: skipped, as there is no --pages")
        return
    folder, files = inputs.work / "main_text", sorted(inputs.pages.glob("*.parquet"))
    copies = max(1, round(3 * inputs.scale))
    for copy in range(copies):
        shutil.copytree(inputs.pages, folder / "pages" / str(copy))
    project(folder, {"sources.local.speeches": {"path": "pages", "html": "main_text", "split": "all"}})
    ours = stage(folder, "ingest", "speeches")
    theirs = peer(folder, "trafilatura_pages", "pages", "theirs.jsonl", worker_count())
    pages = copies * sum(pq.read_metadata(file).num_rows for file in files)
    report(f"Main text of {pages:,} pages", ours, "trafilatura", theirs)
    pieces = open_snapshot(folder / "data/raw/speeches").pieces
    our_rows = (row for piece in pieces for row in piece.read(["file", "line", "text"]).to_pylist())
    their_rows = map(json.loads, (folder / "theirs.jsonl").read_text().splitlines())
    found = [
        {(Path(row["file"]).name, row["line"]): row["text"] for row in rows}
        for rows in (our_rows, their_rows)
    ]
    for file in files:
        our_score, their_score = (_scores(file, texts) for texts in found)
        report_fact(f"Word F1 on {file.stem}: all, every second", our_score, "trafilatura", their_score)
    marked = [(file.name, *each) for file in files for each in _code_and_formulas(file)]
    for kind, is_whole in (("Code blocks", has_code), ("Formulas", has_formula)):
        wanted = [(name, line, source) for name, line, each, source in marked if each == kind]
        ours_whole, theirs_whole = (
            sum(is_whole(texts.get((name, line), ""), source) for name, line, source in wanted)
            for texts in found
        )
        report_fact(f"{kind} that come out whole, of {len(wanted)}", ours_whole, "trafilatura", theirs_whole)
    shutil.rmtree(folder)


def _code_and_formulas(file: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the row, the kind and the source of each block of code and formula in the marked main text.

    That text may write a formula in any way, so a formula counts if the words before it are there.
    """
    for line, row in enumerate(pq.read_table(file, columns=["html", "gold"]).to_pylist(), 1):
        html, gold = _UNSEEN.sub("", row["html"].decode(errors="replace")), _letters(row["gold"])
        for block in _CODE.findall(html):
            code = unescape(_TAG.sub("", _LINE_END.sub("\n", block)))
            if (letters := _letters(code)) and letters in gold:
                yield line, "Code blocks", code
        html = re.sub(r"(?s)<code\b.*?</code>", "", _CODE.sub("", html))
        for found in _FORMULA.finditer(html):
            if html.rfind("<", 0, found.start()) > html.rfind(">", 0, found.start()):
                continue  # It is in an attribute, such as a field's pattern.
            paragraph = html[html.rfind("<p", 0, found.start()) : found.start()]
            if (
                start := _letters(unescape(_TAG.sub("", paragraph.partition("<math")[0])))[:15]
            ) and start in gold:
                yield line, "Formulas", unescape(found[found.lastindex or 0])


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text)


def has_code(text: str, code: str) -> bool:
    """Tell whether the text has the code's lines in a row, each with its indentation. Blank lines aside."""
    found, wanted = (
        "".join(f"\n{line.rstrip()}" for line in each.replace("\xa0", " ").splitlines() if line.strip())
        for each in (text, code)
    )
    return f"{wanted}\n" in f"{found}\n"


def has_formula(text: str, latex: str) -> bool:
    """Tell whether the text has the LaTeX between dollar signs. Spaces and Wikipedia's wrapper aside."""
    latex = re.sub(r"(?s)^\{\\displaystyle(.*)\}$", r"\1", latex.strip())
    return f"${''.join(latex.split())}$" in "".join(text.split())


def _scores(file: Path, texts: Texts) -> str:
    """A page that gave no text scores 0."""
    golds = pq.read_table(file, columns=["gold"])["gold"].to_pylist()
    scores = [word_f1(texts.get((file.name, line), ""), gold) for line, gold in enumerate(golds, 1)]
    return f"{fmean(scores):.3f}, {fmean(scores[1::2]):.3f}"


def word_f1(text: str, gold: str) -> float:
    """Of the two bags of lower-cased words."""
    found, wanted = (Counter(re.findall(r"\w+", each.lower())) for each in (text, gold))
    words = found.total() + wanted.total()
    return 2 * (found & wanted).total() / words if words else 1.0
