"""`corpusmill verify`: checks of every output, made from its content."""
