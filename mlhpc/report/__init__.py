"""Self-contained web pages: the report on results, and the leaderboard. No torch."""
