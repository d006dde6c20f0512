"""Fast, exact operators for sequence models in PyTorch."""

from seqfuse._library import __version__, cmake_prefix_path  # first: it registers the operators
from seqfuse.ctc import (
    CTCLoss,
    ctc_align,
    ctc_beam_search,
    ctc_greedy_decode,
    ctc_loss,
    edit_distance,
)
from seqfuse.lstm import LSTM

__all__ = [
    "LSTM",
    "CTCLoss",
    "__version__",
    "cmake_prefix_path",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_loss",
    "edit_distance",
]
