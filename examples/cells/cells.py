"""Recurrent cells as ordinary modules. `seqfuse.scan` runs each as one kernel a pass.

Every cell takes a frame and a state, and returns the next state. `states` is how many tensors of
shape (N, hidden) that holds.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Pair = tuple[Tensor, Tensor]


class LayerNormLSTM(nn.Module):
    """One norm over all the gates, and one over c, which is carried, as in torchaudio."""

    states = 2

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.input = nn.Linear(features, 4 * hidden, bias=False)
        self.recurrent = nn.Linear(hidden, 4 * hidden, bias=False)
        self.gate_norm, self.cell_norm = nn.LayerNorm(4 * hidden), nn.LayerNorm(hidden)

    def forward(self, x: Tensor, state: Pair) -> Pair:
        h, c = state
        i, f, g, o = self.gate_norm(self.input(x) + self.recurrent(h)).chunk(4, 1)
        c = self.cell_norm(f.sigmoid() * c + i.sigmoid() * g.tanh())
        return o.sigmoid() * c.tanh(), c


class SplitNormLSTM(nn.Module):
    """A norm for each product, and c is carried without its own. NeMo's and Haste's are such."""

    states = 2

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.input = nn.Linear(features, 4 * hidden, bias=False)
        self.recurrent = nn.Linear(hidden, 4 * hidden, bias=False)
        self.input_norm = nn.LayerNorm(4 * hidden)  # its bias is the gates'
        self.recurrent_norm = nn.LayerNorm(4 * hidden, bias=False)
        self.cell_norm = nn.LayerNorm(hidden)

    def forward(self, x: Tensor, state: Pair) -> Pair:
        h, c = state
        gates = self.input_norm(self.input(x)) + self.recurrent_norm(self.recurrent(h))
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.cell_norm(c).tanh(), c


class DreamerGRU(nn.Module):
    states = 1

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden + features, 3 * hidden, bias=False)
        self.norm = nn.LayerNorm(3 * hidden)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        reset, new, update = self.norm(self.linear(torch.cat([h, x], 1))).chunk(3, 1)
        update = torch.sigmoid(update - 1)
        return update * torch.tanh(reset.sigmoid() * new) + (1 - update) * h


class LiGRU(nn.Module):
    """With `norm`, the stabilised SLiGRU. Set `mask` to one dropout mask for all the steps."""

    states = 1

    def __init__(self, features: int, hidden: int, norm: bool = False) -> None:
        super().__init__()
        self.input = nn.Linear(features, 2 * hidden)
        self.recurrent = nn.Linear(hidden, 2 * hidden, bias=False)
        self.norm = nn.LayerNorm(2 * hidden, elementwise_affine=False) if norm else nn.Identity()
        self.mask: Tensor | float = 1.0

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        new, keep = (self.input(x) + self.norm(self.recurrent(h))).chunk(2, 1)
        keep = torch.sigmoid(keep)
        return keep * h + (1 - keep) * torch.relu(new) * self.mask


class PeepholeZoneoutLSTM(nn.Module):
    states = 2

    def __init__(self, features: int, hidden: int, zoneout: float = 0.1) -> None:
        super().__init__()
        self.input = nn.Linear(features, 4 * hidden)
        self.recurrent = nn.Linear(hidden, 4 * hidden, bias=False)
        self.peepholes = nn.Parameter(0.1 * torch.randn(3, hidden))
        self.zoneout = zoneout

    def forward(self, x: Tensor, state: Pair) -> Pair:
        h, c = state
        i, f, g, o = (self.input(x) + self.recurrent(h)).chunk(4, 1)
        to_i, to_f, to_o = self.peepholes
        new_c = torch.sigmoid(f + to_f * c) * c + torch.sigmoid(i + to_i * c) * g.tanh()
        new_h = torch.sigmoid(o + to_o * new_c) * new_c.tanh()
        return self.keep_some(h, new_h), self.keep_some(c, new_c)

    def keep_some(self, old: Tensor, new: Tensor) -> Tensor:
        if self.training:
            return torch.where(
                torch.empty_like(old, dtype=torch.bool).bernoulli_(self.zoneout), old, new
            )
        return self.zoneout * old + (1 - self.zoneout) * new


class EntityAwareLSTM(nn.Module):
    """Set `entities` to one row for each sequence. The input gate sees only that."""

    states = 2
    entities: Tensor

    def __init__(self, features: int, hidden: int, entity_features: int = 8) -> None:
        super().__init__()
        self.input_gate = nn.Linear(entity_features, hidden)
        self.input = nn.Linear(features, 3 * hidden)
        self.recurrent = nn.Linear(hidden, 3 * hidden, bias=False)

    def forward(self, x: Tensor, state: Pair) -> Pair:
        h, c = state
        f, g, o = (self.input(x) + self.recurrent(h)).chunk(3, 1)
        c = f.sigmoid() * c + self.input_gate(self.entities).sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


class SLSTM(nn.Module):
    """Exponential gates. The states are h, c, the normaliser n, and the stabiliser m."""

    states = 4

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.input = nn.Linear(features, 4 * hidden)
        self.recurrent = nn.Linear(hidden, 4 * hidden, bias=False)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        h, c, n, m = state
        i, f, z, o = (self.input(x) + self.recurrent(h)).chunk(4, 1)
        f = F.logsigmoid(f) + m
        m = torch.maximum(f, i)
        i, f = torch.exp(i - m), torch.exp(f - m)
        c, n = f * c + i * z.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m
