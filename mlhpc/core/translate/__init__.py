"""Turning the reference's command lines, YAML files and logs into our settings."""
