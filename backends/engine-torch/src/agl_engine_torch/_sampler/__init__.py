"""The inference half: continuous batching over a prefix cache."""
