"""Reading frames: the pickled records of the official databases, and any file that ASE knows."""
