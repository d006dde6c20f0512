"""Fast, exact operators for sequence models in PyTorch."""

from seqfuse._library import __version__, cmake_prefix_path  # first: it registers the operators
from seqfuse.lstm import LSTM

__all__ = [
    "LSTM",
    "__version__",
    "cmake_prefix_path",
]
