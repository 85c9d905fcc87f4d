"""Token numbers that tell images apart.

Every image fills its place in a prompt with the same token. Inside the engine each of those gets
a number of its own, so caches and trees, which compare only numbers, never confuse two images.

    bits 0-19   the token's id; in an image, its place there
    bits 20-40  how far its rotary position lags behind its index, as it does in Qwen-VL
    bits 41-62  which image; 0 for text
"""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

_ID_BITS, _IMAGE_SHIFT = 20, 41
MOST_IMAGES = 2**22 - 1
T = TypeVar("T", int, Tensor)


def number(id: int, lag: int, image: int = 0) -> int:
    return id | lag << _ID_BITS | image << _IMAGE_SHIFT


def id_of(token: T) -> T:
    return token & (2**_ID_BITS - 1)


def lag_of(token: T) -> T:
    return (token & (2**_IMAGE_SHIFT - 1)) >> _ID_BITS


def image_of(token: T) -> T:
    return token >> _IMAGE_SHIFT


def following(token: int, id: int) -> int:
    """The number of a text token that comes after this one."""
    return number(id, lag_of(token))


def joined(prompt: list[int], reply: list[int]) -> list[int]:
    return prompt + [following(prompt[-1], id) for id in reply]


def continues_image(before: int, token: int) -> bool:
    return token == before + 1 and image_of(token) > 0


def image_runs(tokens: Sequence[int]) -> list[range]:
    """Where an image's tokens stand with no other between them."""
    runs: list[range] = []
    for index, token in enumerate(tokens):
        if index and continues_image(tokens[index - 1], token):
            runs[-1] = range(runs[-1].start, index + 1)
        elif image_of(token):
            runs.append(range(index, index + 1))
    return runs
