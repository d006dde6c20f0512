"""Fast, exact operators for sequence models in PyTorch."""

from seqfuse import _library  # noqa: F401  (registers the operators)
from seqfuse.lstm import LSTM

__all__ = [
    "LSTM",
]
