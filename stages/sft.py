"""Build chat data with assistant-only loss masks, mixed by weight and packed."""

from corpusmill.artifacts.chat_sets import build_sft
from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from corpusmill.settings.params import load_params
from corpusmill.settings.sources import load_held_out
from corpusmill.stage import present, run_stage, write_metrics


def main() -> None:
    params = load_params()
    sft = present(params.sft, "sft")
    snapshots = {name: open_snapshot(layout.snapshot_path(name)) for name in sft.sources}
    metrics = build_sft(
        layout.SFT, snapshots, sft.sources, held_out=load_held_out(params), **sft.as_options()
    )
    write_metrics(metrics, "sft")


if __name__ == "__main__":
    run_stage(main)
