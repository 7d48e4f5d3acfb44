"""Build chat data with assistant-only loss masks, mixed by weight and packed."""

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import build_sft, load_held_out, open_source


def main() -> None:
    params = load_params()
    sft = present(params.sft, "sft")
    snapshots = {name: open_source(name) for name in sft.sources}
    metrics = build_sft(
        layout.SFT, snapshots, sft.sources, held_out=load_held_out(params), **sft.as_options()
    )
    write_metrics(metrics, "sft")


if __name__ == "__main__":
    run_stage(main)
