"""Write the default input as two ordinary JSON Lines files."""

from corpusmill.stage import layout, run_stage, write_metrics
from corpusmill.steps import dialogues, speeches, write_rows


def main() -> None:
    files = {layout.DEMO_SPEECHES: speeches(), layout.DEMO_CHATS: dialogues()}
    metrics = {path.stem: write_rows(path, rows) for path, rows in files.items()}
    write_metrics(metrics, "demo")


if __name__ == "__main__":
    run_stage(main)
