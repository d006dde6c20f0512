"""With `seqfuse.enable()`, speed and rounding change, and nothing else."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from enable_support import assert_like_stock, enabled, places
from support import DTYPES, relative_error, scattered

LAYERS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}
CELLS = {
    "lstm_cell": nn.LSTMCell,
    "gru_cell": nn.GRUCell,
    "rnn_tanh_cell": nn.RNNCell,
    "rnn_relu_cell": lambda *sizes, **options: nn.RNNCell(*sizes, nonlinearity="relu", **options),
}
OURS = {"seqfuse"}
OTHER_STRIDES = "stock: the result would have other strides"
many = settings(max_examples=150)
sizes = st.integers(1, 6)
grad_modes = st.sampled_from([torch.enable_grad, torch.no_grad, torch.inference_mode])


def randn(shape, device, dtype):
    """The same values on each device, with no wait for it."""
    return torch.randn(shape).to(device, dtype, non_blocking=True)


def laid_out(draw, tensor):
    """With its axes in any order in memory, or with gaps."""
    if draw(st.integers(0, 5)) == 0:
        return scattered(tensor)
    axes = list(range(tensor.dim()))
    order = draw(
        st.sampled_from([axes, [*axes[:1], *axes[2:], *axes[1:2]]]) | st.permutations(axes)
    )
    return torch.empty_permuted(
        tensor.shape, order, dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


def draw_precision(draw, device):
    """The module's dtype, the input's, and autocast's or None."""
    dtype = draw(st.sampled_from(DTYPES))
    if dtype != torch.float32 or draw(st.booleans()):
        return dtype, dtype, None
    narrow = draw(st.sampled_from([torch.bfloat16, torch.float16][: 1 + (device.type == "cuda")]))
    return dtype, draw(st.sampled_from([dtype, narrow])), narrow


def stock_has_autocast(name, device):
    """Without AVX-512, oneDNN's LSTM raises in bfloat16."""
    return name != "lstm" or device.type == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def under(mode, device, narrow, function):
    def run():
        with mode(), torch.autocast(device.type, narrow, enabled=narrow is not None):
            return function()

    return run


def draw_state(draw, name, shapes, like):
    if draw(st.booleans()):
        return None, []
    parts = [
        randn(shape, like.device, like.dtype).requires_grad_(draw(st.booleans()))
        for shape in shapes
    ]
    return (tuple(parts), parts) if name.startswith("lstm") else (parts[0], parts[:1])


@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:RNN module weights")
@pytest.mark.parametrize("name", LAYERS)
@many
@given(data=st.data())
def test_layers(device, name, data):
    draw = data.draw
    dtype, input_dtype, narrow = draw_precision(draw, device)
    assume(name != "rnn_relu" or (narrow or dtype).itemsize > 2)  # rounding moves its kinks
    assume(narrow is None or stock_has_autocast(name, device))
    steps, batch, features, hidden = draw(st.tuples(sizes, sizes, sizes, st.integers(2, 20)))
    options = {option: draw(st.booleans()) for option in ("bias", "batch_first", "bidirectional")}
    if name == "lstm" and draw(st.booleans()):
        options["proj_size"] = hidden // 2
    layer = LAYERS[name](features, hidden, draw(st.integers(1, 3)), **options)
    layer.to(device, dtype, non_blocking=True)
    layer.requires_grad_(draw(st.booleans()))
    form = draw(st.sampled_from(["padded", "packed", "unbatched"]))
    rows = [] if form == "unbatched" else [batch]
    frames = [*rows, steps] if layer.batch_first else [steps, *rows]
    x = laid_out(draw, randn((*frames, features), device, input_dtype)).requires_grad_()
    parts = layer.num_layers * (1 + layer.bidirectional)
    shapes = [(parts, *rows, layer.proj_size or hidden), (parts, *rows, hidden)]
    hx, state = draw_state(draw, name, shapes, x if draw(st.booleans()) else layer.weight_hh_l0)
    lengths = draw(st.lists(st.integers(1, steps), min_size=batch, max_size=batch))

    def run():
        packs = form == "packed"
        return layer(pack_padded_sequence(x, lengths, layer.batch_first, False) if packs else x, hx)

    leaves = [x, *state, *layer.parameters()]
    calls = assert_like_stock(under(draw(grad_modes), device, narrow, run), leaves, narrow)
    assert calls == {(name, "seqfuse"): 1}


@pytest.mark.parametrize("name", CELLS)
@many
@given(data=st.data())
def test_cells(device, name, data):
    draw = data.draw
    dtype, input_dtype, narrow = draw_precision(draw, device)
    assume(name != "rnn_relu_cell" or (narrow or dtype).itemsize > 2)
    steps, features, hidden = draw(st.tuples(st.integers(1, 3), sizes, st.integers(1, 20)))
    cell = CELLS[name](features, hidden, bias=draw(st.booleans()))
    cell.to(device, dtype, non_blocking=True)
    cell.requires_grad_(draw(st.booleans()))
    rows = draw(st.lists(sizes, max_size=1))
    x = laid_out(draw, randn((steps, *rows, features), device, input_dtype))
    x.requires_grad_(draw(st.booleans()))
    hx, state = draw_state(draw, name, [(*rows, hidden)] * 2, x)

    def run():
        states = [hx]
        for frame in x:
            states.append(cell(frame, states[-1]))
        return states[1:]

    leaves = [x, *state, *cell.parameters()]
    calls = assert_like_stock(under(draw(grad_modes), device, narrow, run), leaves, narrow)
    assert calls == {(name, "seqfuse"): steps}


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("layout", ["transposed", "expanded"])
def test_a_cell_s_state_may_have_any_layout(device, name, layout):
    cell, x = CELLS[name](3, 5).to(device), torch.randn(4, 3, device=device)
    leaf = torch.randn(5, 4 if layout == "transposed" else 1, device=device, requires_grad=True)
    h = leaf.t().expand(4, 5)
    calls = assert_like_stock(lambda: cell(x, (h, h) if name == "lstm_cell" else h), [leaf])
    assert places(calls) == ({OTHER_STRIDES} if layout == "transposed" else OURS)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_keeps_the_full_precision_of_stock_s_products(name):
    cell, x = CELLS[name](256, 256).cuda(), torch.randn(64, 256, device="cuda")

    def gradient():
        state = cell(x, cell(x))
        return torch.autograd.grad(state[0].sum(), cell.weight_hh)[0]

    with enabled() as calls:
        got = gradient()
    cell, x = cell.double(), x.double()
    assert places(calls) == OURS
    assert relative_error(got, gradient()) < 1e-5


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_has_second_derivatives(device, name):
    cell = CELLS[name](3, 2).to(device, torch.double)
    x = torch.randn(4, 3, dtype=torch.double, device=device, requires_grad=True)

    def run():
        loss = cell(x, cell(x))[0].square().sum()
        return torch.autograd.grad(loss, [x, *cell.parameters()], create_graph=True)

    assert places(assert_like_stock(run, [x, *cell.parameters()])) == OURS


@pytest.mark.parametrize("name", [*CELLS, "gru", "rnn_tanh"])
@pytest.mark.parametrize("frozen", [False, True])
def test_what_stock_does_not_keep_may_be_overwritten(name, frozen):
    """As when an optimizer steps between the backward passes of an actor and of a critic."""

    def run():
        module = (CELLS | LAYERS)[name](3, 5).requires_grad_(not frozen)
        leaf = torch.randn(1, 4, 3)[() if name in LAYERS else 0].requires_grad_(frozen)
        x = leaf.clone()
        loss = module(x)[0].sum()
        with torch.no_grad():
            for tensor in [x] if frozen else module.parameters():
                tensor.mul_(2)
        return torch.autograd.grad(loss, [leaf] if frozen else [*module.parameters()])

    run()
    assert places(assert_like_stock(run)) == OURS


def test_a_batch_first_input_may_be_overwritten_on_the_cpu():
    def run():
        layer, leaf = nn.GRU(5, 5, batch_first=True), torch.randn(4, 6, 5, requires_grad=True)
        x = leaf.clone()
        x += layer(x)[0]
        return torch.autograd.grad(x.sum(), [leaf, *layer.parameters()])

    run()
    assert places(assert_like_stock(run)) == OURS


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("name", ["lstm", "gru", "gru_cell"])
def test_under_autocast_the_weights_and_the_input_may_be_overwritten(device, name):
    if not stock_has_autocast(name, device):
        pytest.skip("stock fails on this CPU")

    def run():
        module = (CELLS | LAYERS)[name](5, 5).to(device)
        leaf = torch.randn(4, 5).to(device).requires_grad_()
        x = leaf.clone()
        with torch.autocast(device.type):
            loss = module(x)[0].float().sum()
        with torch.no_grad():
            for tensor in [x, *module.parameters()]:
                tensor.mul_(2)
        return torch.autograd.grad(loss, [leaf, *module.parameters()])

    run()
    assert places(assert_like_stock(run, precision=torch.bfloat16)) == OURS


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_input_of_an_even_kernel_with_the_same_size_may_be_overwritten(device):
    def run():
        conv = nn.Conv1d(4, 4, 4, padding="same", groups=4).to(device)
        x = torch.randn(2, 4, 9).to(device)
        x += conv(x)
        return torch.autograd.grad(x.sum(), conv.weight)

    run()
    assert places(assert_like_stock(run)) == OURS


# Each takes (2, 4, 6).
FAMILIES = {
    "gru": lambda x: nn.GRU(6, 3).to(x.device)(x)[0],
    "gru_cell": lambda x: nn.GRUCell(6, 3).to(x.device)(x[0]),
    "conv1d": lambda x: nn.Conv1d(4, 4, 3, groups=4).to(x.device)(x),
    "max_pool1d": lambda x: F.max_pool1d(x, 2),
    "ctc_loss": lambda x: F.ctc_loss(x, torch.ones(4, 1).long(), [2] * 4, [1] * 4),
}


@pytest.mark.parametrize("function", FAMILIES.values(), ids=FAMILIES)
def test_no_upstream_gradient_gives_none_and_batched_ones_keep_no_graph(function):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: None)

    x = torch.randn(2, 4, 6, requires_grad=True)
    with enabled() as calls:
        result = function(x)
    assert places(calls) == OURS
    options = {"retain_graph": True, "allow_unused": True}
    assert torch.autograd.grad(Stop.apply(result).sum(), x, **options) == (None,)
    upstream = torch.randn(3, *result.shape)
    assert not torch.autograd.grad(result, x, upstream, is_grads_batched=True)[0].requires_grad


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_does_not_see_a_frozen_weight_s_gradient():
    gru, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    gru.weight_ih_l0.requires_grad_(False)
    x[0, 0, 0] = math.inf
    with torch.autograd.detect_anomaly():
        assert places(assert_like_stock(lambda: gru(x), [*gru.parameters()])) == OURS


def test_a_convolution_s_bias_may_be_overwritten(device):
    def run():
        conv = nn.Conv1d(4, 4, 3, groups=4).to(device)
        loss = conv(torch.randn(2, 4, 9).to(device)).square().sum()
        nn.init.zeros_(conv.bias)
        return torch.autograd.grad(loss, [*conv.parameters()])

    run()
    assert places(assert_like_stock(run)) == OURS


@many
@given(data=st.data())
def test_ctc_loss(device, data):
    draw = data.draw
    steps, batch, classes = draw(st.tuples(st.integers(1, 12), sizes, st.integers(2, 6)))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    scores = laid_out(draw, randn((steps, batch, classes), device, dtype)).requires_grad_()
    blank = draw(st.sampled_from([0, classes - 1]))
    frames = [draw(st.just(steps) | st.integers(0, steps)) for _ in range(batch)]
    counts = [draw(st.integers(0, 4)) for _ in range(batch)]
    integers = {
        "dtype": draw(st.sampled_from([torch.int32, torch.int64])),
        "device": draw(st.sampled_from(["cpu", device])),
    }
    targets = (torch.randint(classes - 1, (batch, 4)) + (blank == 0)).to(**integers)
    is_batched = batch > 1 or draw(st.booleans())
    if not is_batched or draw(st.booleans()):
        targets = torch.cat([row[:count] for row, count in zip(targets, counts, strict=True)])
    lengths = [frames, counts]
    if draw(st.booleans()):
        lengths = [torch.tensor(values, **integers) for values in lengths]
    reduction = draw(st.sampled_from(["none", "mean", "sum"]))
    # Without it, stock's gradient is NaN where a target does not fit.
    zero_infinity = draw(st.booleans())
    mode = draw(grad_modes) if zero_infinity else torch.no_grad
    if scores.is_cuda and targets.dtype == torch.int32:  # cuDNN is wrong on the rest, or raises
        assume(min(frames) == steps and min(counts) > 0 and reduction != "mean")
        scores = scores.detach().contiguous().requires_grad_()

    def run():
        given = scores if is_batched else scores[:, 0]
        return F.ctc_loss(given, targets, *lengths, blank, reduction, zero_infinity)

    calls = assert_like_stock(under(mode, device, None, run), [scores])
    assert places(calls) == OURS or "cuDNN" in min(places(calls))


def test_a_label_that_is_the_blank_goes_to_stock(device):
    scores = torch.randn(9, 2, 4, device=device).log_softmax(2)
    targets = torch.tensor([[1, 0, 2], [3, 3, 0]], device=device)
    calls = assert_like_stock(lambda: F.ctc_loss(scores, targets, [9, 9], [3, 3]))
    assert "label that is the blank" in min(places(calls))


@pytest.mark.parametrize("frame", [0, 2, 4])
def test_a_nan_spoils_the_loss_only_where_it_spoils_stock_s(frame):
    scores, targets = torch.randn(5, 1, 4), torch.tensor([[1, 2, 3]])
    scores[frame, 0, 2] = math.nan
    assert F.ctc_loss(scores, targets, [5], [3]).isnan() == (frame == 2)
    assert_like_stock(lambda: F.ctc_loss(scores, targets, [5], [3]))


def draw_window(draw, dims, **most):
    return {
        name: draw(st.lists(st.integers(name != "padding", limit), min_size=1, max_size=dims))
        for name, limit in most.items()
    }


def draw_signal(draw, dims, channels, device, dtype):
    shape = [*draw(st.lists(st.integers(1, 3), max_size=1)), channels]
    shape += [draw(st.just(1) | st.integers(4, 12)) for _ in range(dims)]
    return laid_out(draw, randn(shape, device, dtype)).requires_grad_(draw(st.booleans()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dims", [1, 2])
@many
@given(data=st.data())
def test_depthwise_convolution(device, dims, data):
    draw = data.draw
    dtype, input_dtype, narrow = draw_precision(draw, device)
    channels, multiplier = draw(st.integers(2, 9)), draw(st.integers(1, 2))
    x = draw_signal(draw, dims, channels, device, input_dtype)
    kernel = [draw(st.integers(1, 4)) for _ in range(dims)]
    weight = laid_out(draw, randn((channels * multiplier, 1, *kernel), device, dtype))
    leaves = [x, weight.requires_grad_(), randn(len(weight), device, dtype).requires_grad_()]
    leaves = leaves[: draw(st.integers(2, 3))]
    window = draw_window(draw, dims, stride=2, padding=3, dilation=2)
    window["padding"] = draw(st.sampled_from([window["padding"]] * 4 + ["same", "valid"]))
    convolve = F.conv1d if dims == 1 else F.conv2d
    run = under(
        draw(grad_modes), device, narrow, lambda: convolve(*leaves, **window, groups=channels)
    )
    calls = assert_like_stock(run, leaves)
    assert places(calls) <= OURS | {OTHER_STRIDES} or raises(run)


@pytest.mark.parametrize("dims", [1, 2])
@many
@given(data=st.data())
def test_max_pooling(device, dims, data):
    draw = data.draw
    x = draw_signal(draw, dims, draw(st.integers(1, 9)), device, draw(st.sampled_from(DTYPES)))
    with torch.no_grad():
        x.round_()  # ties
        # With the channels last, CUDA's stock kernel sends a window of -inf's gradient outside it.
        specials = [0, math.nan] if x.is_cuda and x.requires_grad else [0, math.nan, -math.inf]
        x[torch.rand(x.shape) < 0.2] = draw(st.sampled_from(specials))
    window = draw_window(draw, dims, kernel_size=4, stride=3, padding=1, dilation=2)
    # A window of padding alone makes stock write outside the gradient.
    assume(max(window["dilation"]) == 1 or min(x.shape[-dims:]) > 1)
    pool, ceil_mode = F.max_pool1d if dims == 1 else F.max_pool2d, draw(st.booleans())
    run = under(draw(grad_modes), device, None, lambda: pool(x, **window, ceil_mode=ceil_mode))
    calls = assert_like_stock(run, [x])
    assert places(calls) <= OURS | {OTHER_STRIDES} or raises(run)


def raises(function):
    try:
        function()
    except RuntimeError:
        return True
    return False


def lstm_with(x, h, c, count=4, layers=1):
    weights = [*nn.LSTM(3, 5).to(x.device, x.dtype).parameters()][:count]
    return torch.lstm(x, (h, c), weights, True, layers, 0.0, True, False, False)


def ctc_with(z, shape, targets, *rest, **options):
    return F.ctc_loss(z(*shape), torch.tensor(targets), *rest, **options)


# `z` makes zeros on the device.
WRONG_CALLS = {
    "no steps": lambda z: lstm_with(z(0, 2, 3), z(1, 2, 5), z(1, 2, 5)),
    "wider state": lambda z: lstm_with(z(4, 2, 3).half(), z(1, 2, 5), z(1, 2, 5)),
    "missing weights": lambda z: lstm_with(z(4, 2, 3), z(1, 2, 5), z(1, 2, 5), count=1),
    "cell features": lambda z: torch.gru_cell(z(2, 4), z(2, 5), z(15, 3), z(15, 5)),
    "cell batch": lambda z: torch.gru_cell(z(2, 3), z(1, 5), z(15, 3), z(15, 5)),
    "cell rank": lambda z: torch.gru_cell(z(3), z(5), z(15, 3), z(15, 5)),
    "cell dtype": lambda z: torch.gru_cell(z(2, 3), z(2, 5).double(), z(15, 3), z(15, 5)),
    "cell states": lambda z: torch.lstm_cell(z(2, 3), [z(2, 5)], z(20, 3), z(20, 5)),
    "half scores": lambda z: F.ctc_loss(z(5, 1, 3).half(), torch.tensor([[1]]), [5], [1]),
    "long input": lambda z: ctc_with(z, (5, 1, 3), [[1]], [6], [1]),
    "long target": lambda z: ctc_with(z, (5, 1, 3), [[1]], [5], [2]),
    "spare labels": lambda z: ctc_with(z, (5, 1, 3), [1, 2], [5], [1]),
    "spare labels unbatched": lambda z: ctc_with(z, (5, 3), [1, 2], [5], [1]),
    "blank": lambda z: ctc_with(z, (5, 1, 3), [[1]], [5], [1], blank=3),
    "real lengths": lambda z: ctc_with(z, (5, 1, 3), [[1]], torch.ones(1), torch.ones(1)),
    "channels": lambda z: F.conv1d(z(1, 2, 9), z(4, 1, 3), groups=4),
    "two paddings": lambda z: F.conv1d(z(1, 4, 9), z(4, 1, 3), padding=(2, 0), groups=4),
    "padding's name": lambda z: F.conv1d(z(1, 4, 9), z(4, 1, 3), padding="full", groups=4),
    "strided same": lambda z: F.conv1d(z(1, 4, 9), z(4, 1, 3), None, 2, "same", groups=4),
    "short input": lambda z: F.conv2d(z(1, 4, 2, 2), z(4, 1, 3, 3), groups=4),
    "bias": lambda z: F.conv1d(z(1, 4, 9), z(4, 1, 3), z(3), groups=4),
    "weight's dtype": lambda z: F.conv1d(z(1, 4, 9), z(4, 1, 3).double(), groups=4),
    "wide padding": lambda z: F.max_pool1d(z(1, 4, 9), 2, padding=2),
    "no stride": lambda z: F.max_pool2d(z(1, 4, 9, 9), 2, stride=0),
    "pool's rank": lambda z: F.max_pool2d(z(9, 9), 2),
}


@pytest.mark.parametrize("call", WRONG_CALLS.values(), ids=WRONG_CALLS)
def test_errors_are_stock_s(device, call):
    def run():
        return call(lambda *shape: torch.zeros(shape, device=device))

    with pytest.raises((RuntimeError, IndexError, ValueError)):
        run()
    assert assert_like_stock(run).total() == 1
