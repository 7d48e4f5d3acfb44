"""Files, Hub datasets and chat layouts, turned into documents."""
