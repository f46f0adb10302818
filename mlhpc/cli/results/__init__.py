"""The commands that score, check, package and report results."""
