"""Trains the recogniser with a layer-norm LSTM through `seqfuse.scan`, or through a plain loop.

The folder needs train/ and test/ inside it, with images beside their .gt.txt transcriptions.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import seqfuse
from batches import LineSet, shuffled_indices
from line_files import alphabet_of, read_folder
from option_types import DEFAULT_DEVICE, device, positive
from recogniser import STRIDES, ConvolutionalFront, Design, Recogniser
from trainer import LEARNING_RATE, Trainer, character_error_rate, read_all, scheduled_rate

sys.path.append(str(Path(__file__).resolve().parents[1] / "cells"))
from cells import LayerNormLSTM


def loop(cell: nn.Module, inputs: Tensor, state: Any, lengths: Tensor, reverse: bool) -> Any:
    outputs, frames = [], inputs.unbind()
    has_frame = (torch.arange(len(inputs))[:, None] < lengths).to(inputs.device).unsqueeze(2)
    for t in range(len(inputs))[:: -1 if reverse else 1]:
        state = tuple(map(torch.where, [has_frame[t]] * 2, cell(frames[t], state), state))
        outputs.append(state[0] * has_frame[t])
    return torch.stack(outputs[::-1] if reverse else outputs), state


class CellRecogniser(Recogniser):
    def __init__(self, design: Design, run: Callable[..., Any]) -> None:
        super().__init__(design)
        sizes = ConvolutionalFront.FEATURES, design.hidden_size
        self.lstm, self.run = nn.ModuleList(LayerNormLSTM(*sizes) for _ in range(2)), run

    def recur(self, features: Tensor, frames: Tensor) -> Tensor:
        zeros = features.new_zeros(len(frames), self.design.hidden_size)
        halves = [
            self.run(cell, features, (zeros, zeros), lengths=frames, reverse=reverse)[0]
            for cell, reverse in zip(self.lstm, (False, True), strict=True)
        ]
        return torch.cat(halves, 2)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=positive, default=500)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--device", type=device, default=DEFAULT_DEVICE)
    parser.add_argument("--loop", action="store_true", help="run the cell in a plain loop")
    options = parser.parse_args(argv)
    if not (options.folder / "test").is_dir():
        parser.error("it needs a folder with train/ and test/")
    parts = read_folder(options.folder, STRIDES["conv"])
    alphabet = alphabet_of(parts[0])
    lines, test = (LineSet(part or [], alphabet, options.device) for part in parts)

    torch.manual_seed(0)
    model = CellRecogniser(Design(alphabet), loop if options.loop else seqfuse.scan)
    trainer = Trainer(model, options.device)
    batches, start = shuffled_indices(len(lines), options.batch_size, seed=0), time.perf_counter()
    for step in range(options.steps):
        rate = scheduled_rate(LEARNING_RATE, step, options.steps)
        loss = trainer.step(lines.batch(next(batches)), rate)
    progress = f"{options.steps} steps, {time.perf_counter() - start:.0f} s: loss {loss.item():.3f}"
    print(f"{progress}, character errors {character_error_rate(read_all(model, test, 64)):.2%}")


if __name__ == "__main__":
    main()
