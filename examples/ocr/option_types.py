"""Values on the command line, for argparse's `type`."""

import math
from argparse import ArgumentTypeError

import torch

DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDEST_BEAM = 65_536  # of seqfuse.ctc_beam_search


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"got {text}, but needs a positive integer")
    return int(text)


def beam_width(text: str) -> int:
    if int(text) > WIDEST_BEAM:
        raise ArgumentTypeError(f"got {text}, but needs at most {WIDEST_BEAM}")
    return int(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"got {text}, but needs a finite number that is not negative")
    return float(text)


def device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if text not in present:
        raise ArgumentTypeError(f"got {text}, but PyTorch sees only {', '.join(present)}")
    return torch.device(text)
