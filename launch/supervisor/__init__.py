"""Watching over running instances, and recording what became of each."""
