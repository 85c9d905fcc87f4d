"""Frozen weights laid out for the compiled kernels: one linear layer, or a whole decoder."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from agl_engine_torch._layers.cpu import structures
from agl_engine_torch._layers.cpu.build import load

_threads = torch.get_num_threads


def pack_weights(weights: Sequence[Tensor]) -> list[Tensor | None]:
    """bfloat16 copies, in panels that are two SIMD vectors wide. None where one would lose bits.

    The copies lie together on huge pages, which a decoding step reads a fifth faster.
    """
    sizes, lanes = [weight.numel() for weight in weights], load().lanes()
    memory = mmap.mmap(-1, max(1, sum(sizes)) * torch.bfloat16.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    places = torch.frombuffer(memory, dtype=torch.bfloat16)[: sum(sizes)].split(sizes)

    def pack(weight: Tensor, place: Tensor) -> Tensor | None:
        if weight.dtype != torch.float32 or len(weight) % (2 * lanes):
            return None
        if not all(torch.equal(rows, rows.bfloat16().float()) for rows in weight.split(256)):
            return None
        panels = weight.bfloat16().unflatten(0, (-1, 2, lanes))
        return place.view(len(panels), -1, lanes, 2).copy_(panels.permute(0, 3, 2, 1))

    return list(map(pack, weights, places))


class PackedLinear:
    """`panels` come from `pack_weights`. `lora` is filled in by `with_lora`."""

    def __init__(self, panels: Tensor, bias: Tensor | None, lora: Sequence[Tensor] = ()) -> None:
        self._panels, self._bias, self._lora = panels, bias, lora
        count, depth, lanes, _ = panels.shape
        self.structure = found = structures.Linear(depth, count * 2 * lanes, panels.data_ptr())
        found.bias = None if bias is None else bias.data_ptr()
        if lora:
            found.downs, found.ups, found.offsets = (each.data_ptr() for each in lora)
            found.ranks, found.rank = lora[0].shape[1], lora[1].shape[1]

    def with_lora(self, downs: Tensor, ups: Sequence[Tensor]) -> "PackedLinear | None":
        """`downs` is every A, as [depth, all ranks]. `ups` is each scaled B, as [columns, rank]."""
        lanes, rank = self._panels.shape[2], ups[0].shape[1]
        panel = 2 * lanes
        if rank % lanes or any(len(up) % panel or up.shape[1] != rank for up in ups):
            return None
        if sum(map(len, ups)) != self.structure.columns:  # one of the merged layers has no adapter
            return None
        offsets = [n * rank for n, up in enumerate(ups) for _ in range(len(up) // panel)]
        panels = torch.cat(list(ups)).float().unflatten(0, (-1, panel)).mT.contiguous()
        lora = downs.contiguous(), panels, torch.tensor(offsets)
        return PackedLinear(self._panels, self._bias, lora)

    def __call__(self, x: Tensor) -> Tensor:
        x, (rows, depth), layer = x.contiguous(), x.shape, self.structure
        assert depth == layer.depth and x.dtype == torch.float32
        output = x.new_empty((rows, layer.columns))
        load().linear(_threads(), x.data_ptr(), output.data_ptr(), rows, ctypes.byref(layer))
        return output


class PackedLayer(NamedTuple):
    """A Llama-style layer, in the order of `structures.DecoderLayer`."""

    linears: Sequence[PackedLinear]
    norms: Sequence[tuple[Tensor, float]]
    heads: int
    key_heads: int
    width: int
    window: int
    scale: float
    residual_scale: float

    def is_supported(self) -> bool:
        depths = (linear.structure.depth for linear in self.linears)
        is_float32 = all(weight.dtype == torch.float32 for weight, _ in self.norms)
        return is_float32 and not self.width % 32 and not any(depth % 16 for depth in depths)


class PackedDecoder:
    """Runs a decoding step in one call. Python's own work would take a third of a small model's."""

    def __init__(self, layers: Sequence[PackedLayer]) -> None:
        self._layers = layers
        self._structures = (structures.DecoderLayer * len(layers))()
        for index, (linears, norms, *sizes) in enumerate(layers):
            own = [structures.Norm(weight.data_ptr(), epsilon) for weight, epsilon in norms]
            own += [structures.Norm()] * (4 - len(own))
            parts = *(linear.structure for linear in linears), *own, *sizes
            self._structures[index] = structures.DecoderLayer(*parts)

    def __call__(
        self, x: Tensor, rope: Sequence[Tensor], step: structures.Step, caches: Iterable[Tensor]
    ) -> Tensor:
        """`caches` has, for each layer, the prefix cache's tensor and then the blocks'."""
        x, rope = x.clone(memory_format=torch.contiguous_format), [t.contiguous() for t in rope]
        count, addresses = len(self._layers), [each.data_ptr() for each in caches]
        assert len(addresses) == 2 * count and len(x) == step.query_count
        assert all(each.shape == (len(x), 1, self._layers[0].width) for each in rope)
        tensors = (each.data_ptr() for each in (x, *rope))
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        load().decode_layers(
            _threads(), ctypes.byref(step), self._structures, count, *tensors, table
        )
        return x
