"""All that `show` can look into, by name."""

from typing import get_args

from corpusmill.audit.show.texts import TextView
from corpusmill.audit.show.tokens import TokenView
from corpusmill.outputs.artifacts import Kind
from corpusmill.project.settings.params import Params

View = TokenView | TextView

_OWN_FILES = {"split": "windows", "stream": "stream"}  # the reader for each role that a user's file can have


def list_views(params: Params) -> dict[str, View]:
    """Token artifacts, the user's own files of tokens, and then documents."""
    outputs, views = params.outputs(), dict[str, View]()
    artifacts = [
        (each, each.tokenizer) for each in outputs if each.reader in get_args(Kind) and each.tokenizer
    ]
    for output, tokenizer in artifacts:
        views[output.name] = TokenView(output.name, output.path, output.reader, tokenizer)
    for output, tokenizer in artifacts:
        for own in output.entry.inputs():
            if own.role in _OWN_FILES and own.path not in (each.path for each in outputs):
                name = own.key.rpartition(".")[2]
                views[name] = TokenView(name, own.path, _OWN_FILES[own.role], tokenizer, has_origins=False)
    for output in outputs:
        if output.reader == "snapshot":
            views[output.name] = TextView(output.name, output.path)
        elif output.reader == "held_out":
            folders = {f"{output.name}/{source}": output.path / source for source in params.held_out}
            # `auto` holds nothing out of a source with one document.
            views |= {
                n: TextView(n, each)
                for n, each in folders.items()
                if each.exists() or not output.path.exists()
            }
    return views
