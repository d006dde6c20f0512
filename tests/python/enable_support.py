"""Runs a stock program with and without `seqfuse.enable()`, and compares all that it can see."""

import re
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

import seqfuse
from seqfuse import _plans
from support import reseed

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def counts(report):
    rows = re.findall(r"^(\w+) +(\d+)  (.*)$", report, re.MULTILINE)
    return Counter({(op, place): int(calls) for op, calls, place in rows})


@contextmanager
def enabled(*, forced=True):
    """Yields a Counter, by operator and place, that holds the block's calls once it has ended.
    If `forced`, our kernels also take the calls that are too small to gain."""
    before, calls = counts(seqfuse.report()), Counter()
    seqfuse.enable()
    try:
        with _plans.forced("enable", "seqfuse" if forced else ""):
            yield calls
    finally:
        seqfuse.disable()
        calls.update(counts(seqfuse.report()) - before)


def places(calls):
    return {place for _, place in calls}


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def results_and_gradients(function, leaves):
    reseed()
    results = [leaf for leaf in tree_leaves(function()) if isinstance(leaf, torch.Tensor)]
    roots = [result for result in results if result.requires_grad]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if not roots or not leaves:
        return results, []
    upstream = [torch.randn(root.shape).to(root, non_blocking=True) for root in roots]
    return results, torch.autograd.grad(roots, leaves, upstream, allow_unused=True)


def assert_close(pairs, tolerance):
    """On the host, after one wait: each wait is slow on a GPU that processes share."""
    assert all((got is None) == (want is None) for got, want in pairs)
    pairs = [pair for pair in pairs if pair[0] is not None]
    copies = [[part.detach().to("cpu", non_blocking=True) for part in pair] for pair in pairs]
    if any(want.is_cuda for _, want in pairs):
        torch.cuda.synchronize()
    assert all(got.device == want.device for got, want in pairs)
    for got, want in copies:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        scale = max(want.nan_to_num(0, 0, 0).abs().max().item(), 1) if want.numel() else 1
        if not torch.allclose(got, want, 0, tolerance * scale, equal_nan=True):
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)


def assert_like_stock(function, leaves=(), precision=None):
    """The same error, or the same results and gradients of `leaves` within the rounding of
    `precision`, which by default is the results' dtype. Returns the calls that were counted."""
    try:
        want, want_gradients = results_and_gradients(function, leaves)
    except Exception as error:
        want = error
    with enabled() as calls:
        try:
            got, gradients = results_and_gradients(function, leaves)
        except Exception as error:
            if not isinstance(want, Exception):
                raise
            got = error
    if isinstance(want, Exception):
        assert type(got) is type(want), want
        assert str(got).splitlines()[:1] == str(want).splitlines()[:1]
        return calls
    pairs = [*zip([*got, *gradients], [*want, *want_gradients], strict=True)]
    assert_close(pairs, TOLERANCES.get(precision or want[0].dtype, 0))
    for ours, stock in zip(got, want, strict=True):
        assert ours.requires_grad == stock.requires_grad
        assert ours._is_view() <= stock._is_view()  # a view refuses `detach_`
        for size, *strides in zip(stock.shape, ours.stride(), stock.stride(), strict=True):
            assert size == 1 or strides[0] == strides[1], (ours.stride(), stock.stride())
        if stock.dim() == 4:
            assert torch.ops.aten.is_strides_like_format(
                ours, torch.channels_last
            ) == torch.ops.aten.is_strides_like_format(stock, torch.channels_last)
    return calls
