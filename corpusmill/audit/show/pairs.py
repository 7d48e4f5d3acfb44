"""A preference pair as text: its prompt once, and its two answers side by side."""

import shutil

from corpusmill.audit.show.excerpts import Excerpt, describe_origin
from corpusmill.audit.terminal import one_line, paint
from corpusmill.core.errors import printable

_LEAST_WIDTH = 40


def pair_as_text(chosen: Excerpt, rejected: Excerpt, *, color: bool) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    start = chosen.preference["prompt_tokens"]
    table = Table(box=box.MINIMAL, show_edge=False, pad_edge=False, expand=True)
    for side, style in ((chosen, "green"), (rejected, "red")):
        heading = f"{side.preference['answer']}, {len(side.pieces) - start:,} tokens"
        table.add_column(heading, header_style=f"bold {style}", ratio=1, overflow="fold")
    table.add_row(
        *(Text(printable("".join(side.texts()[start:])).rstrip("\n")) for side in (chosen, rejected))
    )
    width = max(_LEAST_WIDTH, shutil.get_terminal_size((120, 24)).columns)
    console = Console(
        width=width, height=24, color_system="standard" if color else None, force_terminal=color
    )
    with console.capture() as answers:
        console.print(table)
    heading = (
        f"{chosen.artifact} {chosen.split} pair {chosen.preference['pair']}: {describe_origin(chosen.origin)}"
    )
    prompt = printable("".join(chosen.texts()[:start])).rstrip("\n")
    lines = [line.rstrip() for line in answers.get().rstrip("\n").split("\n")]
    return "\n".join([paint(one_line(heading), "1" if color else ""), prompt, *lines])
