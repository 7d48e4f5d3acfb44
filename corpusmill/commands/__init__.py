"""One module a subcommand of `corpusmill`, each with `add_arguments(parser)` and `run(arguments)`."""
