"""Every op on more than 2^31 elements, and after running out of memory."""

import gc
import itertools
import os

import pytest
import torch

from op_table import assert_same_bits, every_op
from support import relative_error

pytestmark = pytest.mark.xdist_group("memory")
FRAMES, WIDTH = 256, 64


@pytest.fixture(autouse=True)
def memory_given_back():
    yield
    torch.cuda.empty_cache()


def after_blank_samples(tensor, batch_axis, batch):
    """`tensor` as the last samples of a batch in which all others are zeros, of length zero."""
    if batch_axis is None:
        return tensor
    shape = list(tensor.shape)
    shape[batch_axis] = batch
    whole = tensor.new_zeros(shape)
    last_part(whole, tensor).copy_(tensor)
    return whole


def last_part(whole, like):
    return whole[tuple(slice(-size, None) for size in like.shape)]


def problems(op, device, elements):
    """A small problem, and the same at the end of one whose first input has `elements`."""
    small = op.inputs(device, torch.bfloat16, FRAMES, WIDTH)
    axes = [axis for _, axis in op.draw(FRAMES, WIDTH)]
    batch = elements * small[0].shape[axes[0]] // small[0].numel()
    if op.name.startswith("depthwise_conv"):
        small[2].zero_()  # with a bias, blank samples would add to the gradients
    return small, [after_blank_samples(x, axis, batch) for x, axis in zip(small, axes, strict=True)]


@every_op
def test_more_than_2_to_the_31_elements(op, device):
    if device.type == "cpu" and not os.environ.get("SEQFUSE_TEST_LARGE"):
        pytest.skip("takes minutes and 40 GiB: set SEQFUSE_TEST_LARGE=1")
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    small, large = problems(op, device, 2**31 + 2**27)
    for got, want in zip(op.step(large), op.step(small), strict=True):
        assert relative_error(last_part(got, want), want) <= 2e-2 * want.is_floating_point()


@every_op
@pytest.mark.cuda
def test_recovery_after_running_out_of_memory(op):
    """Raises the allocator's limit little by little, so that one allocation after another fails."""
    _, inputs = problems(op, "cuda", 2**24)
    want = op.step(inputs)
    gc.collect()
    torch.cuda.empty_cache()
    held, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    try:
        for spare in itertools.count(-16 * 2**20, 16 * 2**20):
            limit = max(reserved + spare, 0) / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(limit)
            try:
                got = op.step(inputs)
                break
            except torch.OutOfMemoryError:
                pass
            assert torch.cuda.memory_allocated() == held
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same_bits(got, want)
