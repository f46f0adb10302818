"""Reading logs, scoring, checking, pruning and packaging. Imports no torch."""
