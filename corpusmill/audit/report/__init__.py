"""The report: one HTML page that describes a built project, with no script and nothing to fetch."""
