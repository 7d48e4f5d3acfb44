"""Stop a mistake in params.yaml here: DVC deletes a stage's outputs before it runs the stage."""

from corpusmill.stage import layout, load_params, run_stage
from corpusmill.steps import (
    ignore_rules,
    refuse_known_faults,
    remove_stale_records,
    start_records,
    write_bytes,
)


def main() -> None:
    params = load_params()
    refuse_known_faults(params)
    remove_stale_records(params)
    start_records(params)
    write_bytes(layout.IGNORED, ignore_rules(params))
    # Constant, so that running this stage reruns no other.
    write_bytes(layout.CHECKED, b"params.yaml is valid\n")


if __name__ == "__main__":
    run_stage(main)
