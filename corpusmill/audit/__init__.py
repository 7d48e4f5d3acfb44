"""Tools that read finished artifacts: verify, show, diff, the report and the probe."""
