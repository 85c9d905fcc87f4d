"""The CPU, with one rule broken in each subclass."""

from agl_engine_torch._cpu import CPU


class Description(CPU):
    seen = "cannot be bytes"

    def memory(self):
        return super().memory() // 2**30


class Arithmetic(CPU):
    seen = "meta"

    def setup(self):
        return "meta"
