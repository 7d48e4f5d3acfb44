"""`python -m corpusmill`, which runs the copy of the package in the current project."""

from corpusmill.cli import main

if __name__ == "__main__":
    main()
