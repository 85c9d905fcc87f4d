"""A store's error that may pass does not end a run, and one that lasts does."""

import pytest

from agl import AGLError
from agl._storage.opening import with_retries
from agl.plugin import StaleAttemptError


class Failing:
    def __init__(self, *errors):
        self.errors = list(errors)

    async def unfinished(self, run):
        if self.errors:
            raise self.errors.pop(0)
        return 7


async def test_an_unknown_error_gets_two_more_tries_and_a_refusal_none():
    unknown = AGLError("the database failed")
    assert await with_retries(Failing(unknown, unknown)).unfinished("run") == 7
    with pytest.raises(AGLError, match="the database failed"):
        await with_retries(Failing(unknown, unknown, unknown)).unfinished("run")
    with pytest.raises(StaleAttemptError):
        await with_retries(Failing(StaleAttemptError("ended"))).unfinished("run")
