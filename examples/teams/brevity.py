"""The reward that the three teams share."""

WORDS = 8


def reward(answer: str, topic: str) -> float:
    """Half for keeping to the topic, and half for coming close to the wanted length."""
    length = max(0.0, 1 - abs(len(answer.split()) - WORDS) / (4 * WORDS))
    return (float(topic in answer.lower()) + length) / 2
