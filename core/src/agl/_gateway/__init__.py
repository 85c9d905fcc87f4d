"""Answers the agent's model calls over HTTP, and records them."""
