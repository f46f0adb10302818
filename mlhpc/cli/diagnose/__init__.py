"""The commands that examine a machine."""
