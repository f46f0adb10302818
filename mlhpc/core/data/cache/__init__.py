"""Emptying the caches of a node before the clock, and telling truthfully whether that worked."""
