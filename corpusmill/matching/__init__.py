"""Match texts by their words, and decide what leaks into training. leaks.py lists the rules."""
