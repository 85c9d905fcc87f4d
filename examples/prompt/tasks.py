"""Customers' messages, each with the team that it is for and the city that it names."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

PROBLEMS = {
    "billing": [
        "I was charged twice",
        "my invoice shows the wrong price",
        "I still wait for my refund",
        "my card payment was declined",
    ],
    "shipping": [
        "my parcel has not arrived",
        "the courier lost my package",
        "the delivery is a week late",
        "the box went to the wrong address",
    ],
    "technical": [
        "the app crashes when it starts",
        "the website shows an error",
        "the update will not install",
        "the screen freezes all the time",
    ],
}
CITIES = ["Lima", "Oslo", "Cairo", "Dublin", "Osaka", "Perth", "Quito", "Turin", "Lagos", "Porto"]
CITIES += ["Boston", "Madrid", "Nairobi", "Seoul", "Vienna", "Toronto", "Mumbai", "Prague"]
FORMS = [
    "Hello from {city}, {problem}.",
    "I live in {city} and {problem}.",
    "Please help, {problem}. I am in {city}.",
    "Since I moved to {city}, {problem}.",
    "This is our {city} office: {problem}.",
]


def generate(draws: random.Random) -> Iterator[dict[str, Any]]:
    for team, problems in PROBLEMS.items():
        for problem, city, form in itertools.product(problems, CITIES, FORMS):
            yield {"message": form.format(problem=problem, city=city), "team": team, "city": city}
