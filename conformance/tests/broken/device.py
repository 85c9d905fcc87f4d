"""The CPU, with one rule broken in each subclass."""

import torch
from torch.overrides import TorchFunctionMode

from agl_engine_torch._cpu import CPU


class Description(CPU):
    seen = "cannot be bytes"

    def memory(self):
        return super().memory() // 2**30


class Arithmetic(CPU):
    seen = "meta"

    def setup(self):
        return "meta"


class Faulty(CPU):
    """One kernel is wrong, on the engine's own thread alone."""

    def setup(self):
        faulty = self

        class Mode(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function is faulty.kernel[0]:
                    return faulty.kernel[1](*args)
                return function(*args, **kwargs or {})

        Mode().__enter__()
        return "cpu"


class Sampling(Faulty):
    seen = "the CPU's scores differ"
    kernel = (torch.nn.functional.silu, torch.relu)


class GradientStep(Faulty):
    seen = "the gradient is"
    kernel = (torch.nn.functional.silu, lambda x: (x * x.sigmoid()).detach())


class Checkpoints(Faulty):
    seen = "the saved and the loaded differ"
    kernel = (
        torch.Tensor.copy_,
        lambda to, source: to if to.requires_grad else to.set_(source.clone()),
    )
