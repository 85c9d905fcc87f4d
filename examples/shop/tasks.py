"""Customers of the shop. Most leave out a fact that the agent must ask for."""

import random
from collections.abc import Iterator
from typing import Any

CITIES = ["Paris", "Rome", "Oslo", "Lima", "Cairo", "Tokyo", "Dublin", "Madrid", "Berlin", "Boston"]
CANCEL = ["Please cancel {order}.", "I no longer want {order}.", "Can you call off {order}?"]
REDIRECT = [
    "Please send {order} to {city}.",
    "I have moved to {city}, and {order} should go there.",
    "Can {order} be delivered to {city}?",
]
KEEP = ["Do not cancel {order}, I still want it.", "Thank you, {order} has arrived in {city}."]
# A customer as small as Granite 350M keeps to its part only if it is given its line.
ANSWER = 'When the assistant asks you anything, say "My order number is {number}."'


def generate(draws: random.Random) -> Iterator[dict[str, Any]]:
    for number in range(1003, 10_000, 7):  # no two tasks share an order
        city = draws.choice(CITIES)
        openings, wish, state = draws.choices(
            [
                (CANCEL, "You want to cancel your order.", "cancelled"),
                (REDIRECT, f"You want your order sent to {city}.", f"going to {city}"),
                (KEEP, "You want no change to your order.", None),
            ],
            weights=[2, 2, 1],
        )[0]
        order = f"order {number}" if draws.random() < 0.25 else "my order"
        yield {
            "question": draws.choice(openings).format(order=order, city=city),
            "goal": f"{wish} {ANSWER.format(number=number)}",
            "changes": {str(number): state} if state else {},
        }
