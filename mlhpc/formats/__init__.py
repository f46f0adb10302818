"""The files that mlhpc stores and reads back, each with its version. No torch."""
