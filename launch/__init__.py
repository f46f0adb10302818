"""Planning and supervising many runs, without torch."""
