"""One run: its set-up, the timed loop, the train step, validation and checkpoints."""
