"""Connectionist temporal classification: the loss, forced alignment, decoding and edit distance.

`log_probs` is `(T, N, C)`. Every function applies the log-softmax itself, unless `normalize=False`,
so it takes logits or log-probabilities. Lengths are lists, or integer tensors on either device.
Integer results are int64, padded with -1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqfuse import _C, _portable_ops
from seqfuse._lengths import Lengths, as_tensor
from seqfuse._losses import integers, reduction_number
from seqfuse._module import Module
from seqfuse._operators import operator

_ctc_loss = operator("ctc_loss", _portable_ops.ctc_loss)
_linear_ctc_loss = operator("linear_ctc_loss")


class CTCGreedyResult(NamedTuple):
    """What the best path spells. Token k lies on the frames `[starts[k], ends[k])`."""

    tokens: Tensor  #: (N, T)
    lengths: Tensor  #: (N,)
    score: Tensor  #: (N,), the path's log-probability
    starts: Tensor  #: (N, T)
    ends: Tensor  #: (N, T)
    confidences: Tensor  #: (N, T), a token's mean probability over its frames


class CTCBeamResult(NamedTuple):
    """The most probable transcriptions, best first."""

    tokens: Tensor  #: (N, nbest, T)
    lengths: Tensor  #: (N, nbest)
    scores: Tensor  #: (N, nbest), log-probabilities


class CTCAlignment(NamedTuple):
    """The best path that spells the target. Token k lies on the frames `[starts[k], ends[k])`."""

    path: Tensor  #: (N, T), each frame's class
    frame_scores: Tensor  #: (N, T), and its log-probability
    score: Tensor  #: (N,), -inf if the target cannot fit
    starts: Tensor  #: (N, S)
    ends: Tensor  #: (N, S)
    confidences: Tensor  #: (N, S), a token's mean probability over its frames


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    normalize: bool = True,
    stock_gradient: bool = False,
) -> Tensor:
    """`F.ctc_loss` fused with the log-softmax: exact on long inputs, and repeatable.

    Args:
        log_probs: `(T, N, C)` or `(T, C)`. Half input gives a float32 loss.
        targets: padded, `(N, S)`, or concatenated.
        input_lengths: each sample's frames. Later frames are ignored and get gradient 0.
        target_lengths: each sample's labels.
        blank: the blank's class, which no label may equal.
        reduction: `"none"`, `"sum"`, or `"mean"`, the mean of `loss / max(target length, 1)`.
        zero_infinity: whether a target that cannot fit has loss 0 rather than inf.
        normalize: if false, the scores are used as they are, and the gradient is minus the
            posterior.
        stock_gradient: with `normalize=False`, whether the gradient is `F.ctc_loss`'s instead: the
            scores' exponential minus the posterior.
    """
    targets, frames, counts = integers(log_probs, targets, input_lengths, target_lengths)
    if stock_gradient and not normalize and log_probs.is_cuda and not torch.compiler.is_compiling():
        are_tensors = isinstance(input_lengths, Tensor) and isinstance(target_lengths, Tensor)
        normalize = _C.ctc_goes_to_cudnn(log_probs, targets, frames, counts, are_tensors, blank)
    loss: Tensor = _ctc_loss(
        log_probs,
        targets,
        frames,
        counts,
        blank,
        reduction_number("ctc_loss", reduction),
        zero_infinity,
        normalize,
        stock_gradient,
    )
    return loss


torch.fx.wrap("ctc_loss")  # a traced `CTCLoss` is one call: its lengths may be lists or tensors


def linear_ctc_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`ctc_loss(F.linear(input, weight, bias), ...)`, without storing the logits unless small.

    `input` is `(T, N, D)` or `(T, D)`, `weight` is `(C, D)`, and `bias` is `(C,)` or None. Frames
    past a length are ignored, NaN too. The other arguments are those of `ctc_loss`.
    """
    loss: Tensor = _linear_ctc_loss(
        input,
        weight,
        bias,
        *integers(input, targets, input_lengths, target_lengths),
        blank,
        reduction_number("linear_ctc_loss", reduction),
        zero_infinity,
    )
    return loss


class CTCLoss(Module, nn.CTCLoss):
    """`ctc_loss` as a module. It is made with the options, and called with the scores, the targets
    and both lengths."""

    stock_gradient = False  # of modules that were pickled without it

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        normalize: bool = True,
        stock_gradient: bool = False,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.normalize = normalize
        self.stock_gradient = stock_gradient

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths
    ) -> Tensor:
        return ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
            normalize=self.normalize,
            stock_gradient=self.stock_gradient,
        )


def ctc_greedy_decode(
    log_probs: Tensor,
    input_lengths: Lengths | None = None,
    blank: int = 0,
    *,
    normalize: bool = True,
) -> CTCGreedyResult:
    """Takes each frame's best class, the lowest of equals, then drops repeats and blanks."""
    lengths = None if input_lengths is None else as_tensor(input_lengths, log_probs)
    return CTCGreedyResult(
        *torch.ops.seqfuse.ctc_greedy_decode(log_probs, lengths, blank, normalize)
    )


def ctc_beam_search(
    log_probs: Tensor,
    input_lengths: Lengths | None = None,
    blank: int = 0,
    *,
    beam_width: int = 16,
    nbest: int = 1,
    normalize: bool = True,
) -> CTCBeamResult:
    """Prefix beam search, which keeps the `beam_width` most probable prefixes after each frame.

    Where fewer than `nbest` transcriptions are possible, the rest have length 0 and score -inf.
    """
    lengths = None if input_lengths is None else as_tensor(input_lengths, log_probs)
    return CTCBeamResult(
        *torch.ops.seqfuse.ctc_beam_search(log_probs, lengths, blank, beam_width, nbest, normalize)
    )


def ctc_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    *,
    normalize: bool = True,
) -> CTCAlignment:
    """Forced alignment: the most probable path that spells each of the padded `(N, S)` targets."""
    lengths = as_tensor(input_lengths, log_probs), as_tensor(target_lengths, log_probs)
    labels = as_tensor(targets, log_probs)
    return CTCAlignment(*torch.ops.seqfuse.ctc_align(log_probs, labels, *lengths, blank, normalize))


def edit_distance(a: Tensor, b: Tensor, a_lengths: Lengths, b_lengths: Lengths) -> Tensor:
    """The Levenshtein distance between the rows of two padded integer tensors, on `a`'s device."""
    lengths = as_tensor(a_lengths, a), as_tensor(b_lengths, a)
    distances: Tensor = torch.ops.seqfuse.edit_distance(a, as_tensor(b, a), *lengths)
    return distances
