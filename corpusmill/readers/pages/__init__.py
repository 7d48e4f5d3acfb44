"""Turn a parsed page into text: its formulas, its layout, and the choice of its main content."""
