"""The shapes that the recurrent benchmarks share."""

from typing import NamedTuple

import torch

FIELDS = "T,N,input,H,layers,directions"


class LayerShape(NamedTuple):
    steps: int
    batch: int
    features: int
    hidden: int
    layers: int
    directions: int

    def training_flops(self, gates: int) -> int:
        """Those of the matrix products, forward and backward, with equal lengths."""
        inputs = self.features + (self.layers - 1) * self.directions * self.hidden
        weights = self.directions * gates * self.hidden * (inputs + self.layers * self.hidden)
        return 6 * self.steps * self.batch * weights

    def ragged_lengths(self) -> torch.Tensor:
        """Uniform in [T/2, T], on the host."""
        return torch.randint(max(self.steps // 2, 1), self.steps + 1, (self.batch,))


SHAPES = {
    "clstm": LayerShape(800, 32, 48, 100, 1, 2),
    "kraken": LayerShape(400, 16, 960, 200, 3, 2),
    "crnn": LayerShape(256, 64, 512, 256, 2, 2),
    "speech": LayerShape(500, 32, 512, 512, 3, 2),
    "ds2": LayerShape(400, 32, 1024, 1024, 1, 2),
    "lm": LayerShape(70, 80, 400, 1150, 1, 1),
    "series": LayerShape(1000, 256, 32, 128, 2, 1),
    "rl": LayerShape(128, 512, 256, 256, 1, 1),
    "basecall": LayerShape(1000, 64, 384, 384, 1, 1),
    "one": LayerShape(500, 1, 256, 256, 1, 1),
}

# The GRU and the RNN also have the shapes of speech enhancement and synthesis.
AUDIO_SHAPES = {
    "denoise": LayerShape(300, 64, 256, 256, 2, 1),
    "tiny": LayerShape(600, 528, 8, 16, 1, 1),
    "vocoder": LayerShape(1375, 32, 544, 512, 1, 1),
}

# Where cuDNN's LSTM is at its best. They stay out of the means.
CUDNN_SHAPES = {
    "persistent": LayerShape(1024, 16, 768, 768, 1, 1),
    "wide": LayerShape(128, 512, 1024, 1024, 1, 1),
}

# Source separation, forecasting, reinforcement learning and basecalling fill the chip.
LARGE_SHAPES = {
    "dprnn": LayerShape(250, 1024, 64, 128, 1, 2),
    "bands": LayerShape(32, 4096, 128, 256, 1, 2),
    "bandtime": LayerShape(512, 256, 128, 256, 1, 2),
    "gridnet": LayerShape(128, 2048, 192, 192, 1, 2),
    "forecast": LayerShape(48, 1024, 16, 64, 2, 1),
    "rollout": LayerShape(16, 4096, 128, 128, 1, 1),
    "hydrology": LayerShape(365, 256, 32, 256, 1, 1),
    "reads": LayerShape(1000, 512, 384, 384, 1, 1),
    "tagger": LayerShape(40, 256, 400, 512, 2, 2),
    "wide": CUDNN_SHAPES["wide"],
}


def shapes_in_the_mean(cell: str) -> dict[str, LayerShape]:
    return SHAPES if cell == "lstm" else SHAPES | AUDIO_SHAPES
