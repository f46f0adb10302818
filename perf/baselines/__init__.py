"""What the reference does, written plainly: the yardstick for speed, and a second opinion on the numbers."""
