"""What explains results: reports, the leaderboard, the doctor, the assessment and the storage feed."""
