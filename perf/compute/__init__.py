"""Steps and whole runs: their time, and what a GPU would have to do."""
