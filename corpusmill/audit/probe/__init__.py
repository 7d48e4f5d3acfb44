"""The former place of the probe, for stage scripts that import it from here."""
