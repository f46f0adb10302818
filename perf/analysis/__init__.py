"""Scoring, pruning and reporting on finished runs."""
