"""Finding results under a path, and judging each log."""
