"""A small taskset, to check an installation with: `--env verifiers:agl-verifiers-sample`."""

from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData]):
    @vf.reward
    async def is_right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.strip(" .\n").split()[-1:] == [self.data.answer])


class Sums(vf.Taskset[Sum]):
    def load(self) -> Iterator[Sum]:
        for a in range(2, 8):
            for b in range(a, 8):
                row = {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}
                yield Sum(SumData.model_validate(row), self.config.task)
