"""Ties what an agent does to its attempt, as OpenTelemetry spans."""
