"""All that `show` can look into, by name."""

from pathlib import Path

from corpusmill.audit.artifacts import Artifact, Kind, list_artifacts
from corpusmill.audit.show.texts import TextView
from corpusmill.audit.show.tokens import TokenView
from corpusmill.project import layout
from corpusmill.project.settings.params import Params

View = TokenView | TextView


def list_views(params: Params) -> dict[str, View]:
    views: dict[str, View] = {a.name: TokenView(a) for a in list_artifacts(params)}
    own: list[tuple[str, str, Kind, str]] = [
        ("test_split", params.corpus.test_split, "windows", params.windows.tokenizer),
        ("base", params.quality.base, "stream", params.quality.tokenizer),
    ]
    for name, path, kind, tokenizer in own:
        if Path(path) not in (layout.TEST_SPLIT, layout.COMMUNICATION):
            views[name] = TokenView(
                Artifact(name, Path(path), kind, Path(tokenizer), Path()), has_origins=False
            )
    for source in params.sources.names():
        views[f"raw/{source}"] = TextView(f"raw/{source}", layout.snapshot_path(source))
    return views
