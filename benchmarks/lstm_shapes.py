"""The LSTM shapes that the GPU and CPU benchmarks share."""

from typing import NamedTuple

import torch

FIELDS = "T,N,input,H,layers,directions"


class LstmShape(NamedTuple):
    steps: int
    batch: int
    features: int
    hidden: int
    layers: int
    directions: int

    def training_flops(self) -> int:
        """Those of the matrix products, forward and backward, with equal lengths."""
        inputs = self.features + (self.layers - 1) * self.directions * self.hidden
        weights = self.directions * 4 * self.hidden * (inputs + self.layers * self.hidden)
        return 6 * self.steps * self.batch * weights

    def ragged_lengths(self) -> torch.Tensor:
        """Uniform in [T/2, T], on the host."""
        return torch.randint(max(self.steps // 2, 1), self.steps + 1, (self.batch,))


SHAPES = {
    "clstm": LstmShape(800, 32, 48, 100, 1, 2),
    "kraken": LstmShape(400, 16, 960, 200, 3, 2),
    "crnn": LstmShape(256, 64, 512, 256, 2, 2),
    "speech": LstmShape(500, 32, 512, 512, 3, 2),
    "ds2": LstmShape(400, 32, 1024, 1024, 1, 2),
    "lm": LstmShape(70, 80, 400, 1150, 1, 1),
    "series": LstmShape(1000, 256, 32, 128, 2, 1),
    "rl": LstmShape(128, 512, 256, 256, 1, 1),
    "basecall": LstmShape(1000, 64, 384, 384, 1, 1),
    "one": LstmShape(500, 1, 256, 256, 1, 1),
}

# Where cuDNN is at its best. They have goals of their own and stay out of the means.
CUDNN_SHAPES = {
    "persistent": LstmShape(1024, 16, 768, 768, 1, 1),
    "wide": LstmShape(128, 512, 1024, 1024, 1, 1),
}
