"""Write the default input as two ordinary JSON Lines files."""

import orjson

from corpusmill.stage import layout, run_stage, write_metrics
from corpusmill.steps import Tally, dialogues, speeches, write_bytes


def main() -> None:
    metrics = {}
    for path, rows in ((layout.DEMO_SPEECHES, speeches), (layout.DEMO_CHATS, dialogues)):
        tally = Tally()
        lines = [orjson.dumps(row) + b"\n" for row in rows(tally)]
        write_bytes(path, b"".join(lines))
        metrics[path.stem] = tally.as_metrics() | {"rows_written": len(lines)}
    write_metrics(metrics, "demo")


if __name__ == "__main__":
    run_stage(main)
