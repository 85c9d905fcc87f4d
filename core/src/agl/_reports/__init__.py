"""Reads what a run did: scores, metrics and a diagnosis."""
