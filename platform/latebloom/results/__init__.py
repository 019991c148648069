"""Answers from a record: the winner, its model, the leaderboard and the report."""
