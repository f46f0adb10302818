"""One self-contained page on results."""
