"""Read a report, and check what the stage read to make it."""

import html
import re
import shutil
from contextlib import chdir

from corpusmill.project.lock import setting_at
from corpusmill.project.stanzas import pipeline
from corpusmill.settings.params import load_params

OUTPUTS = ["data/report.html", "metrics/report_info.json", "metrics/token_coverage.csv"]


def page(folder):
    return (folder / "data/report.html").read_text("utf-8")


def sections(folder):
    return dict(re.findall(r'<section id="(\w+)">(.*?)</section>', page(folder), re.DOTALL))


def section(folder, name):
    return sections(folder)[name]


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup.replace("<wbr>", ""))).split())


def copy_deps(folder, other):
    """The report's deps, and what they stand for: cards for snapshots, origins for shards."""
    with chdir(folder):
        params = load_params()
        deps = pipeline(params)["stages"]["report"]["deps"]
    paths = {re.sub(r"\$\{(.*)\}", lambda match: setting_at(params, match[1]), dep) for dep in deps}
    paths |= {"params.yaml", "data/raw"}
    for name, shards in params.shards.items():
        paths |= {f"data/shards/{name}", shards.tokenizer}
    for path in sorted(path for path in paths if (folder / path).exists() and not (other / path).exists()):
        (other / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (folder / path).is_dir() else shutil.copy)(folder / path, other / path)
    return other
