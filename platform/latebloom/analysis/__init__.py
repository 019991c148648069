"""Answers from a record: leaderboard, intervals, report and scaling laws."""
