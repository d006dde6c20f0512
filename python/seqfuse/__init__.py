"""Fast, exact operators for sequence models in PyTorch."""

from seqfuse._library import __version__, cmake_prefix_path  # first: it registers the operators
from seqfuse.conversion import convert, revert
from seqfuse.ctc import (
    CTCLoss,
    ctc_align,
    ctc_beam_search,
    ctc_greedy_decode,
    ctc_loss,
    edit_distance,
    linear_ctc_loss,
)
from seqfuse.decoding import CTCDecoder, NGramModel
from seqfuse.depthwise_conv import (
    DepthwiseConv1d,
    DepthwiseConv2d,
    depthwise_conv1d,
    depthwise_conv2d,
)
from seqfuse.gru import GRU
from seqfuse.lstm import LSTM
from seqfuse.max_pool import MaxPool1d, MaxPool2d, max_pool1d, max_pool2d
from seqfuse.reduce import clip_grad_norm_, l2_loss, mean, mse_loss, sum, vector_norm
from seqfuse.rnn import RNN
from seqfuse.scanning import scan
from seqfuse.takeover import disable, enable, report
from seqfuse.transducer import joint_rnnt_loss, rnnt_loss

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "CTCDecoder",
    "CTCLoss",
    "DepthwiseConv1d",
    "DepthwiseConv2d",
    "MaxPool1d",
    "MaxPool2d",
    "NGramModel",
    "__version__",
    "clip_grad_norm_",
    "cmake_prefix_path",
    "convert",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_loss",
    "depthwise_conv1d",
    "depthwise_conv2d",
    "disable",
    "edit_distance",
    "enable",
    "joint_rnnt_loss",
    "l2_loss",
    "linear_ctc_loss",
    "max_pool1d",
    "max_pool2d",
    "mean",
    "mse_loss",
    "report",
    "revert",
    "rnnt_loss",
    "scan",
    "sum",
    "vector_norm",
]
