"""The kinds of launch: scored, grid, scaling sweep and rehearsal."""
