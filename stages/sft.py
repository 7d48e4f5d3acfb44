"""Build chat data with assistant-only loss masks, mixed by weight and packed."""

from corpusmill.core.snapshots import open_snapshot
from corpusmill.project import layout
from corpusmill.project.kinds.held_out import load_held_out
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.sft.build import build_sft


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
