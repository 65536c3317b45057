"""`compare`: its entrants, their runs, the statistics and the leaderboard."""
