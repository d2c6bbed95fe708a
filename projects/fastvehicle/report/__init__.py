"""Leaderboards, printed tables, plots and the HTML report."""
