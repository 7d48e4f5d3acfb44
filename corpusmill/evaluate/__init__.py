"""Small models that score data: `compare`, `tune` and the probe."""
