"""Runs the user's agent, and routes its clients to the gateway."""
