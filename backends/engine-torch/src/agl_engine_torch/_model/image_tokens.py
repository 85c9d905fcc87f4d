"""Extended token ids, which tell images apart.

Every image is written in a prompt with the same placeholder token. Inside the engine each
placeholder gets a distinct id, so the prefix cache and the packing never confuse two images.

    bits 0-19   the token's id; in an image, the token's place in that image
    bits 20-40  its index minus its rotary position, which differ after an image in Qwen-VL
    bits 41-62  the image's serial number; 0 for text
"""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

_ID_BITS, _IMAGE_SHIFT = 20, 41
MAX_IMAGES = 2**22 - 1
T = TypeVar("T", int, Tensor)


def encode(id: int, lag: int, image: int = 0) -> int:
    return id | lag << _ID_BITS | image << _IMAGE_SHIFT


def id_of(token: T) -> T:
    return token & (2**_ID_BITS - 1)


def lag_of(token: T) -> T:
    return (token & (2**_IMAGE_SHIFT - 1)) >> _ID_BITS


def image_of(token: T) -> T:
    return token >> _IMAGE_SHIFT


def text_after(token: int, id: int) -> int:
    """The extended id of the text token `id`, when it follows `token`."""
    return encode(id, lag_of(token))


def with_reply(prompt: list[int], reply: list[int]) -> list[int]:
    return prompt + [text_after(prompt[-1], id) for id in reply]


def continues_image(before: int, token: int) -> bool:
    return token == before + 1 and image_of(token) > 0


def image_runs(tokens: Sequence[int]) -> list[range]:
    """The ranges of consecutive tokens that belong to one image."""
    runs: list[range] = []
    for index, token in enumerate(tokens):
        if index and continues_image(tokens[index - 1], token):
            runs[-1] = range(runs[-1].start, index + 1)
        elif image_of(token):
            runs.append(range(index, index + 1))
    return runs
