"""Starts a run, and hands it to an algorithm or an evaluation."""
