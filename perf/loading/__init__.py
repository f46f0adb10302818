"""Reading, staging and delivering samples."""
