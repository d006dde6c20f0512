"""Runs a program as one persistent kernel."""

import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from seqfuse._scan.cuda_source import CellSource, Layout, bound_operands
from seqfuse._scan.driver import Kernel
from seqfuse._scan.graph import Unfusable
from seqfuse._scan.nvrtc import Binary, compiled
from seqfuse._scan.programs import Array, Program
from seqfuse._scan.values import EXCHANGES

_TILE = 8
_WEIGHT_REGISTERS = (128, 96, 64, 32)  # the next is tried while registers spill
_HARMLESS_SPILL = 16  # bytes

_compiled, _load = cache(compiled), cache(Kernel)  # even where no file can be kept


def layouts(
    program: Program, architecture: int, is_exact: bool, strategy: str = ""
) -> Iterator[Layout]:
    """The better first."""
    widths = [value.width for value in program.values()]
    widths += [size for v in program.products() for size in (v.detail.rows, v.detail.columns)]
    widths += [v.detail for v in program.values() if v.op == "sum"]
    hidden = max(*widths, *(place.width for _, place in program.stores), 1)
    if architecture >= 90 and hidden <= 512 and _exchanges(program) and strategy != "polled":
        units = 16 if hidden <= 256 else 32
        yield Layout(True, units, max(math.ceil(hidden / units), 2), is_exact, _WEIGHT_REGISTERS[0])
    yield Layout(False, 16, math.ceil(hidden / 16), is_exact, _WEIGHT_REGISTERS[0])


def _exchanges(program: Program) -> bool:
    return any(value.op in EXCHANGES for value in program.values())


def build(
    program: Program, layout: Layout, architecture: int, shared_bytes: int
) -> tuple[CellSource, Binary] | None:
    """None if a block's weights do not fit."""
    bound_operands(program)
    best = None
    for registers in _WEIGHT_REGISTERS:
        trial = replace(layout, weight_registers=registers)
        if sum(overflow for _, overflow in trial.weights(program)) > shared_bytes:
            break
        source = CellSource(program, trial)
        binary = _compiled(source.text, architecture)
        if binary.sizes[0] > shared_bytes:
            break
        best = source, binary
        if binary.spilled_bytes <= _HARMLESS_SPILL:
            break
    return best


def _in_words(tensor: Tensor) -> Tensor:
    """With dense rows, which start at whole words."""
    size, (*outer, inner) = tensor.element_size(), tensor.stride()
    is_dense = inner == 1 or tensor.shape[-1] == 1
    if is_dense and (
        size == 4 or not any(n % 4 for n in (tensor.data_ptr(), *(s * size for s in outer)))
    ):
        return tensor
    columns = tensor.shape[-1]
    return tensor.new_empty(*tensor.shape[:-1], columns + -columns % 4)[..., :columns].copy_(tensor)


class CudaPass:
    def __init__(
        self, program: Program, device: torch.device, is_exact: bool, strategy: str
    ) -> None:
        properties: Any = torch.cuda.get_device_properties(device)
        architecture = 10 * properties.major + properties.minor
        if architecture < 80:
            raise Unfusable("is on a GPU older than sm_80")
        if len({value.detail.weights.dtype for value in program.products()}) > 1:
            raise Unfusable("multiplies its state in several dtypes")
        self._is_forward, self._exchanges, self._device = (
            program.is_forward,
            _exchanges(program),
            device,
        )
        self._weights = {value.detail.weights for value in program.products()}
        self._written = set(program.written())
        for layout in layouts(program, architecture, is_exact, strategy):
            if self._exchanges and layout.blocks > properties.multi_processor_count:
                continue
            if built := build(
                program, layout, architecture, properties.shared_memory_per_block_optin
            ):
                self._arrays = built[0].arrays
                self._kernel = _load(built[1], layout, self._exchanges, device.index)
                if self._kernel.most_teams > 0 or not self._exchanges:
                    break
        else:
            raise Unfusable("has more recurrent weights than the GPU can keep on chip")
        self._format = struct.Struct("=Q4i" + "Qqq" * len(self._arrays))
        exchange = "cluster" if layout.is_cluster else "polled"
        self.description = f"{exchange}, {layout.blocks} blocks of {layout.units} units"

    def _spread(self, batch: int) -> tuple[int, int]:
        """The sequences of a tile, and the teams. Forward, thin tiles send fewer packets."""
        kernel = self._kernel
        if not self._exchanges:
            return _TILE, math.ceil(batch / _TILE)
        if self._is_forward and batch <= _TILE * kernel.unshared_teams:
            members = math.ceil(batch / kernel.unshared_teams)
            return members, math.ceil(batch / members)
        waves = math.ceil(batch / (_TILE * kernel.most_teams))
        return _TILE, math.ceil(batch / (_TILE * waves))

    def __call__(
        self, tensors: dict[Array, Tensor | None], steps: int, batch: int, reverse: bool
    ) -> None:
        members, teams = self._spread(batch)
        held, numbers = [], [0, steps, batch, members, teams]
        if self._kernel.mail_bytes:
            held.append(
                torch.zeros(
                    teams * self._kernel.mail_bytes // 4, device=self._device, dtype=torch.int32
                )
            )
            numbers[0] = held[0].data_ptr()
        for array in self._arrays:
            if (tensor := tensors[array]) is None:
                numbers += (0, 0, 0)
                continue
            if array in self._weights:
                if not tensor.is_contiguous() or tensor.data_ptr() % 16:
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
            elif array not in self._written:
                tensor = _in_words(tensor)
            held.append(tensor)
            size, data = tensor.element_size(), tensor.data_ptr()
            by_step = tensor.stride(0) * size if array.varies else 0
            by_sequence = (
                tensor.stride(-2) * size if tensor.dim() > 1 and tensor.shape[-2] > 1 else 0
            )
            if reverse:
                data, by_step = data + (steps - 1) * by_step, -by_step
            numbers += (data, by_step, by_sequence)
        self._kernel.launch(teams, self._format.pack(*numbers))
