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

    def training_step(self, lstm: nn.LSTM, run: Callable[[], torch.Tensor], frames: int) -> Step:
        width = (lstm.proj_size or lstm.hidden_size) * (1 + lstm.bidirectional)
        upstream = torch.randn(frames * width, device=self.x.device, dtype=self.x.dtype)
        leaves = [self.x, *lstm.parameters()]
        return lambda: torch.autograd.grad(run().flatten(), leaves, upstream)

    def equal_steps(self) -> tuple[Step, Step]:
        frames = self.x.shape[0] * self.x.shape[1]
        return (
            self.training_step(self.ours, lambda: self.ours(self.x)[0], frames),
            self.training_step(self.stock, lambda: self.stock(self.x)[0], frames),
        )

    def packed_step(self, lstm: nn.LSTM, lengths: torch.Tensor) -> Step:
        def run() -> torch.Tensor:
            output = lstm(pack_padded_sequence(self.x, lengths, enforce_sorted=False))[0]
            data: torch.Tensor = output.data
            return data

        return self.training_step(lstm, run, int(lengths.sum()))

    def ragged_steps(self, lengths: torch.Tensor) -> tuple[Step, Step]:
        frames = self.x.shape[0] * self.x.shape[1]
        return (
            self.training_step(self.ours, lambda: self.ours(self.x, lengths=lengths)[0], frames),
            self.packed_step(self.stock, lengths),
        )

    def inference_steps(self, *, with_state: bool = False) -> tuple[Step, Step]:
        with torch.no_grad():
            state = self.ours(self.x)[1] if with_state else None
        return (
            torch.no_grad()(lambda: self.ours(self.x, state)),
            torch.no_grad()(lambda: self.stock(self.x, state)),
        )
