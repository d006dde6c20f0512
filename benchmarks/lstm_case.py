"""Our LSTM and the stock one side by side, and the steps that the GPU and CPU benchmarks time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import seqfuse
from harness import Step
from lstm_shapes import LstmShape

STREAMING = [(batch, hidden) for hidden in (64, 256, 1024) for batch in (1, 8, 32)]


def training_step(lstm: nn.LSTM, x: torch.Tensor, run: Callable[[], torch.Tensor]) -> Step:
    width = (lstm.proj_size or lstm.hidden_size) * (1 + lstm.bidirectional)
    upstream = torch.randn(x.shape[:-1].numel() * width, device=x.device, dtype=x.dtype)
    leaves = [x, *lstm.parameters()]

    def step() -> object:
        output = run().flatten()
        return torch.autograd.grad(output, leaves, upstream[: len(output)])

    return step


@dataclass
class Case:
    """Both modules, with the same weights, and an input."""

    ours: seqfuse.LSTM
    stock: nn.LSTM
    x: torch.Tensor

    @classmethod
    def of(
        cls,
        shape: LstmShape,
        dtype: torch.dtype,
        device: torch.device | None = None,
        proj_size: int = 0,
    ) -> "Case":
        sizes = shape.features, shape.hidden, shape.layers
        both = shape.directions == 2
        ours = seqfuse.LSTM(
            *sizes, bidirectional=both, proj_size=proj_size, device=device, dtype=dtype
        )
        stock = nn.LSTM(*sizes, bidirectional=both, proj_size=proj_size, device=device, dtype=dtype)
        stock.load_state_dict(ours.state_dict())
        x = torch.randn(shape.steps, shape.batch, shape.features, device=device, dtype=dtype)
        return cls(ours, stock, x.requires_grad_())

    def equal_steps(self) -> tuple[Step, Step]:
        return (
            training_step(self.ours, self.x, lambda: self.ours(self.x)[0]),
            training_step(self.stock, self.x, lambda: self.stock(self.x)[0]),
        )

    def packed_steps(self, lengths: torch.Tensor) -> tuple[Step, Step]:
        """Both are handed a `PackedSequence`."""
        packed = pack_padded_sequence(self.x.detach(), lengths, enforce_sorted=False)
        frames = packed.data.requires_grad_()
        return (
            training_step(self.ours, frames, lambda: self.ours(packed)[0].data),
            training_step(self.stock, frames, lambda: self.stock(packed)[0].data),
        )

    def ragged_steps(self, lengths: torch.Tensor) -> tuple[Step, Step]:
        """Both start from the padded input, which stock has to pack."""

        def run_stock() -> torch.Tensor:
            output = self.stock(pack_padded_sequence(self.x, lengths, enforce_sorted=False))[0]
            data: torch.Tensor = output.data
            return data

        return (
            training_step(self.ours, self.x, lambda: self.ours(self.x, lengths=lengths)[0]),
            training_step(self.stock, self.x, run_stock),
        )

    def inference_steps(self, *, with_state: bool = False) -> tuple[Step, Step]:
        with torch.no_grad():
            state = self.ours(self.x)[1] if with_state else None
        return (
            torch.no_grad()(lambda: self.ours(self.x, state)),
            torch.no_grad()(lambda: self.stock(self.x, state)),
        )
