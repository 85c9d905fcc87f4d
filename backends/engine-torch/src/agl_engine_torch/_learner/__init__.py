"""The training half: log-probabilities, gradients and optimizer steps."""
