"""seqfuse.scan against the plain loop in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cells
import seqfuse
from scan_reference import Cell, RandomCell, assert_equals_loop, loop, results_of
from seqfuse import _plans
from support import misaligned, relative_error, scattered

pytestmark = pytest.mark.filterwarnings("error:seqfuse.scan")

T, N, D, H = 7, 5, 6, 20


def problem(device, widths=(H,), dtype=None, shape=(T, N, D)):
    dtype = dtype or (torch.float64 if device.type == "cpu" else torch.float32)
    states = [torch.rand(shape[1], width).to(device, dtype) for width in widths]
    return torch.randn(shape).to(device, dtype), states


def example(name, hidden=H, batch=N):
    if name.endswith("Cell"):
        cell = getattr(nn, name)(D, hidden)
        cell.states = 1 + (name == "LSTMCell")
        return cell
    cell = cells.LiGRU(D, hidden, True) if name == "SLiGRU" else getattr(cells, name)(D, hidden)
    vars(cell).pop("mask", None)
    cell.register_buffer("mask", (torch.rand(batch, hidden) > 0.2) / 0.8)
    cell.entities = nn.Parameter(torch.randn(batch, 8))
    for parameter in cell.parameters():  # a norm's gains start as 1
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
    return cell.eval()


EXAMPLES = ["LayerNormLSTM", "SplitNormLSTM", "DreamerGRU", "LiGRU", "SLiGRU", "SLSTM"]
EXAMPLES += ["PeepholeZoneoutLSTM", "EntityAwareLSTM", "LSTMCell", "GRUCell", "RNNCell"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(device, name):
    cell = example(name)
    x, states = problem(device, [H] * cell.states)
    assert_equals_loop(cell.to(x), x, states)


def linear(columns, rows, **options):
    return nn.Linear(columns, rows, **options)


def gate_by_gate(c, x, h, m):
    i, f, g, o, extra = (layer(torch.cat([x, h], -1)) for layer in c.layers)
    m = (f.sigmoid() * m + i.sigmoid() * g.tanh()).clamp(-0.4, 0.4)
    return o.sigmoid() * m.tanh() + 0.1 * extra, m


def original_gru(c, x, h):
    r, z = torch.sigmoid(c.gates(torch.cat([x, h], 1))).chunk(2, 1)
    return z * h + (1 - z) * torch.tanh(c.new(torch.cat([x, r * h], 1)))


def projected(c, x, h, m):
    i, f, g, o = (x @ c.w + h @ c.u).split(H, 1)
    m = f.sigmoid() * m + i.sigmoid() * g.tanh()
    return c.projection(o.sigmoid() * m.tanh()), m


def packed_state(c, x, state):
    h, m = state[:, :H], state[:, H:]
    i, g = torch.addmm(x @ c.w, h, c.u, alpha=0.5).view(-1, 2, H).unbind(1)
    m = 0.9 * m + i.sigmoid() * g
    return torch.cat([m.tanh(), m], 1)


def in_place(c, x, h):
    sums = x @ c.w
    sums += h @ c.u
    z, n = sums.unsafe_chunk(2, 1)
    return F.relu(z.sigmoid_() * h + n.tanh_(), inplace=True)


def halting(c, x, h, total):
    weight = c.score(h).sigmoid()
    return torch.tanh(c.mix(torch.cat([x, h, total], 1))) * weight, total + weight


def straight_through(c, x, h):
    soft = torch.sigmoid(x @ c.w + h @ c.u)
    return soft + ((soft > 0.5).to(soft.dtype) - soft).detach()


def without_gradient(c, x, h):
    with torch.no_grad():
        scale = (h @ c.u).sigmoid().mul_(c.w[0])
    return torch.tanh(x @ c.w + h * scale + h.data / 2)


def norm_of_each_gate(c, x, h):
    z, n = F.layer_norm((x @ c.w + h @ c.u).reshape(len(h), 2, H), [H]).unbind(1)
    return torch.stack([z.sigmoid() * h, n.tanh()], 1).mean(1)


def hoisted_norm(c, x, h):
    """It normalises each step's batch, so the steps must not be taken as one batch."""
    x = F.batch_norm(x, None, None, training=True) - x.max(0).values + x.sum()
    return torch.tanh(0.1 * x @ c.w + h @ c.u)


def plain(step, **more):
    return Cell(step, w=(D, H), u=(H, H), **more), [H]


def double(step, widths=(H,)):
    return Cell(step, w=(D, 2 * H), u=(H, 2 * H)), widths


AS_WRITTEN = {
    "a Linear a gate": lambda: (
        Cell(gate_by_gate, layers=nn.ModuleList(linear(D + H, H) for _ in range(5))),
        [H, H],
    ),
    "the original GRU": lambda: (
        Cell(original_gru, gates=linear(D + H, 2 * H), new=linear(D + H, H)),
        [H],
    ),
    "a projection": lambda: (
        Cell(projected, w=(D, 4 * H), u=(9, 4 * H), projection=linear(H, 9)),
        [9, H],
    ),
    "two states in one tensor": lambda: double(packed_state, [2 * H]),
    "in place": lambda: double(in_place),
    "a norm of each gate": lambda: double(norm_of_each_gate),
    "one number a sequence": lambda: (
        Cell(halting, score=linear(H, 1), mix=linear(D + H + 1, H)),
        [H, 1],
    ),
    "two states in a product": lambda: (
        Cell(
            lambda c, x, y, z: (y + 0.1 * z, z + 0.1 * torch.tanh(c.all(torch.cat([x, z, y], 1)))),
            all=linear(D + 2 * H, H),
        ),
        [H, H],
    ),
    "states that swap": lambda: (
        Cell(lambda c, x, a, b, d: (b, a, (x @ c.w).tanh() + a), w=(D, H)),
        [H] * 3,
    ),
    "the last frame as a state": lambda: (
        Cell(lambda c, x, h, last: ((last @ c.w + h).tanh(), x), w=(D, H)),
        [H, D],
    ),
    "no product": lambda: plain(lambda c, x, h: F.relu(x @ c.w + c.u[0] * h)),
    "a norm and no product": lambda: plain(
        lambda c, x, h: F.normalize(x @ c.w + h) * (h.std(1, keepdim=True) + 1)
    ),
    "RMS norm": lambda: plain(
        lambda c, x, h: c.norm(x @ c.w + h @ c.u).tanh(), norm=nn.RMSNorm(H, 1e-6)
    ),
    "weights of weights": lambda: plain(
        lambda c, x, h: h + c.rate.exp() * torch.tanh(x @ c.w + h @ (c.u - c.u.T)),
        rate=nn.Parameter(torch.tensor(-2.0)),
    ),
    "einsum": lambda: plain(
        lambda c, x, h: torch.einsum(
            "bi,ji->bj", (x @ c.w + torch.einsum("...i, ij -> ...j", h, c.u)).tanh(), c.u
        )
    ),
    "a norm of cat([x, h])": lambda: (
        Cell(
            lambda c, x, h: c.all(c.norm(torch.cat([x, h], 1))).tanh(),
            all=linear(D + H, H),
            norm=nn.LayerNorm(D + H),
        ),
        [H],
    ),
    "no_grad": lambda: plain(without_gradient),
    "straight through": lambda: plain(straight_through),
    "batch norm of the input": lambda: plain(hoisted_norm),
    "the largest unit": lambda: plain(
        lambda c, x, h: (x @ c.w + h @ c.u).log_softmax(1).tanh() + h.amax(1, True) / 2
    ),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_cells_as_their_authors_write_them(device, name):
    cell, widths = AS_WRITTEN[name]()
    x, states = problem(device, widths)
    assert_equals_loop(cell.to(x), x, states)


@pytest.mark.parametrize("seed", range(40))
def test_random_cells(device, seed):
    if device.type == "cuda" and seed >= 4:
        pytest.skip("each takes a second to compile")
    hidden, batch = [3, 16, 37, 70][seed % 4], [1, 2, 16, 37, 11][seed % 5]
    cell = RandomCell(seed, D, hidden, batch)
    x, states = problem(device, [hidden] * cell.states, shape=(1 + seed % 6, batch, D))
    options = {"reverse": seed % 2 == 1}
    if seed % 3 == 0:
        options["lengths"] = torch.randint(len(x) + 1, (batch,))
        options["resets"] = torch.rand(x.shape[:2], device=device) < 0.2
    assert_equals_loop(cell.to(x), x, states, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_dtypes(device, dtype):
    x, states = problem(device, [33, 33], dtype)
    assert_equals_loop(example("SplitNormLSTM", 33).to(x), x, states)


ELEMENTWISE = {
    **{name: getattr(torch, name) for name in ("cos", "exp2", "expm1", "log2", "logit", "rsqrt")},
    **{name: getattr(torch, name) for name in ("sinh", "cosh", "tan", "atanh", "sinc", "frac")},
    **{name: getattr(F, name) for name in ("relu6", "celu", "selu", "hardswish", "tanhshrink")},
    "powers": lambda a: a**1.7 + 2**a + a**-2 + a**a,
    "roundings": lambda a: a * ((5 * a).ceil() + (-5 * a).trunc() + (a - 0.5).sign()),
    "logic": lambda a: torch.where((a > 0.5) & ~(a > 0.7) | (a < 0.3), a, 0.0),
    "several operands": lambda a: torch.addcmul(a, a, 1 - a, value=2).logaddexp(a).xlogy(a),
    "glu": lambda a: F.glu(torch.cat([a, 1 - a], 1)),
}


def test_all_elementwise_operators_in_one_cell(device):
    def step(_, x, h):
        return sum(op((x + h).sigmoid()).tanh() for op in ELEMENTWISE.values()) / len(ELEMENTWISE)

    assert_equals_loop(Cell(step), *problem(device, [D]))


def test_gradients_at_kinks_are_autograds(device):
    def step(_, x, h):
        a = x + h
        return a.clamp(0, 1) + a.relu() + a.abs() + torch.maximum(a, x) + F.hardtanh(a) - a.round()

    x = torch.randint(-1, 2, (2, N, H), device=device).float()
    assert_equals_loop(Cell(step), x, [torch.zeros_like(x[0])])


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_resets_are_the_lstms(device, reverse):
    x, (h, c) = problem(device, [H, H])
    lstm, cell = (
        seqfuse.LSTM(D, H, reverse=reverse, batch_first=True).to(x),
        nn.LSTMCell(D, H).to(x),
    )
    cell.load_state_dict({name.split("_l0")[0]: p for name, p in lstm.state_dict().items()})
    x, lengths = x.transpose(0, 1), [7, 0, 3, 1, 6]
    options = {"lengths": lengths, "resets": torch.rand(N, T, device=device) < 0.3}
    x[2, 3:] = torch.nan
    want, (_, want_c) = lstm(x, (h[None], c[None]), **options)
    got, (_, got_c) = seqfuse.scan(cell, x, (h, c), reverse=reverse, batch_first=True, **options)
    assert relative_error(got, want) < 2e-3
    assert relative_error(got_c, want_c[0]) < 2e-3
    got.sum().backward()
    assert all(p.grad.isfinite().all() for p in cell.parameters())


def test_a_nan_stays_in_its_sequence_and_before_a_reset(device):
    x, states = problem(device, [H, H])
    x[1, 2], resets = torch.nan, torch.zeros(T, N, dtype=torch.bool, device=device)
    resets[4, 2] = True
    output, _ = seqfuse.scan(example("LayerNormLSTM").to(x), x, tuple(states), resets=resets)
    assert output.isnan().any(2).nonzero().tolist() == [[1, 2], [2, 2], [3, 2]]


@pytest.mark.parametrize("layout", [scattered, misaligned])
def test_any_strides(device, layout):
    cell = Cell(lambda c, x, h: torch.tanh(x + F.linear(h, c.u)), u=(H, H)).to(device, torch.half)
    cell.u.data = layout(cell.u.data)
    x, (h,) = problem(device, dtype=torch.half, shape=(T, N, H))
    assert_equals_loop(cell, layout(x), [layout(h)])


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_a_float32_state_may_have_any_size(device, size):
    cell, _ = plain(lambda c, x, h: (x @ c.w + h @ c.u) / 2)
    x, (h,) = problem(device, dtype=torch.float32)
    got, want = seqfuse.scan(cell.to(x), x * size, h * size)[0], loop(cell, x * size, h * size)[0]
    assert relative_error(got, want) < 1e-5


def test_a_half_precision_state_keeps_counting(device):
    x = torch.full((600, 1, H), 2**-12, device=device, dtype=torch.bfloat16)
    _, last = seqfuse.scan(lambda x, h: h + x, x, torch.ones_like(x[0]))
    assert last.dtype == torch.bfloat16
    assert (last == torch.tensor(1 + 600 * 2**-12).bfloat16().item()).all()


def test_tuples_of_inputs_and_tensors_that_are_closed_over(device):
    table, u = torch.randn(9, H, device=device), torch.randn(H, H, device=device) / 5
    tokens, gates = torch.randint(9, (T, N), device=device), torch.rand(T, N, 1, device=device)
    h = torch.zeros(N, H, device=device)
    leaves = [table.requires_grad_(), gates.requires_grad_()]

    def cell(frames, h):
        return torch.tanh(F.embedding(frames[0], table) + h @ u) * frames[1]

    got = seqfuse.scan(cell, (tokens, gates), h)[1]
    for frames in zip(tokens, gates, strict=True):
        h = cell(frames, h)
    for pair in zip(
        (got, *torch.autograd.grad(got.sum(), leaves)),
        (h, *torch.autograd.grad(h.sum(), leaves)),
        strict=True,
    ):
        assert relative_error(*pair) < 1e-5


DRAWS = {
    "dropout": lambda h: F.dropout(h * 0 + 0.7, 0.3),
    "rand_like": lambda h: (torch.rand_like(h) < 0.7).to(h.dtype),
    "rand": lambda h: (torch.rand(h.shape, device=h.device) < 0.7) * (h * 0 + 1),
    "bernoulli": lambda h: torch.bernoulli(h * 0 + 0.7),
    "new": lambda h: h.data.new(h.size()).bernoulli_(0.7),
    "bernoulli_": lambda h: h.new_empty(h.size()).bernoulli_(0.7),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_operators_draw_anew_at_each_step_and_follow_the_seed(device, name):
    x = torch.ones(50, 8, 40, device=device, requires_grad=True)

    def run():
        torch.manual_seed(3)
        return seqfuse.scan(lambda x, h: x * DRAWS[name](h), x, x[0].detach())[0]

    output = run()
    assert output.equal(run())
    assert abs(output.mean() - 0.7) < 0.02
    assert abs((output[1:] * output[:-1]).mean() - 0.49) < 0.02
    assert torch.autograd.grad(output.sum(), x)[0].equal(output)


def test_equal_gradients_share_no_memory():
    x, (h,) = problem(torch.device("cpu"))
    cell = Cell(
        lambda c, x, h: c.gain * (c.w(x) + c.u(h)).tanh(), w=linear(D, H), u=linear(H, H), gain=(H,)
    )
    seqfuse.scan(cell.to(x), x, h)[0].sum().backward()
    cell.w.bias.grad.zero_()
    assert cell.u.bias.grad.all()


def test_autocast(device):
    cell = example("DreamerGRU").to(device)
    x, states = problem(device, [H], torch.float32)

    def run(*arguments):
        with torch.autocast(device.type, torch.bfloat16):
            return seqfuse.scan(*arguments)

    got, want = results_of(run, cell, x, states), results_of(loop, cell, x, states)
    assert {result.dtype for result in got} == {torch.float32}
    assert all(relative_error(*pair) < 5e-2 for pair in zip(got, want, strict=True))


@pytest.mark.parametrize("name", ["SplitNormLSTM", "GRUCell"])
def test_double_backward(device, name):
    cell = example(name)
    x, states = problem(device, [H] * cell.states)
    state, leaves = (
        tuple(states) if states[1:] else states[0],
        [x.requires_grad_(), *cell.to(x).parameters()],
    )

    def penalty_gradients(run):
        (grad,) = torch.autograd.grad(
            run(cell, x, state, lengths=[7, 2, 0, 7, 5])[0].sum(), x, create_graph=True
        )
        return torch.autograd.grad(grad.square().sum(), leaves, materialize_grads=True)

    for pair in zip(penalty_gradients(seqfuse.scan), penalty_gradients(loop), strict=True):
        assert relative_error(*pair) < 1e-3


def test_compile_checkpoint_inference_mode_and_func(device):
    x, (h,) = problem(device)
    cell = example("DreamerGRU").to(x)

    def loss(x):
        return seqfuse.scan(cell, x.sin(), h)[0].square().sum()

    def gradient(function):
        return torch.autograd.grad(function(x.requires_grad_()), x)[0]

    with torch.inference_mode():
        first = loss(x)
    checkpointed = gradient(
        lambda x: torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False)
    )
    want = gradient(lambda x: loop(cell, x.sin(), h)[0].square().sum())
    assert relative_error(first.clone(), loss(x)) < 1e-6
    assert relative_error(checkpointed, want) < 1e-5
    assert relative_error(torch.func.grad(loss)(x), want) < 1e-5
    with _plans.recorded() as plans:
        assert relative_error(gradient(torch.compile(loss, backend="aot_eager")), want) < 1e-5
    assert plans[0].startswith("scan: fused")


def test_a_full_graph_holds_the_loop():
    x, states = problem(torch.device("cpu"), [H, H])
    cell, options = example("LayerNormLSTM").to(x), {"lengths": torch.tensor([7, 2, 0, 7, 5])}
    compiled = torch.compile(seqfuse.scan, fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="fullgraph"):
        got = results_of(compiled, cell, x, states, **options)
    torch.testing.assert_close(got, results_of(loop, cell, x, states, **options))


def test_ddp_gets_every_gradient(tmp_path):
    x, (h,) = problem(torch.device("cpu"))
    cell = example("GRUCell").to(x)
    want = torch.autograd.grad(loop(cell, x, h)[0].sum(), list(cell.parameters()))
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        layer = Cell(lambda c, x, h: seqfuse.scan(c.cell, x, h)[0], cell=cell)
        model = nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):  # the second fails if the first missed a parameter
            model.zero_grad()
            model(x, h).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close([p.grad for p in cell.parameters()], list(want))


@pytest.mark.parametrize("shape", [(0, N, D), (T, 0, D)])
def test_empty_inputs(device, shape):
    x, (h,) = problem(device, shape=shape)
    output, last = seqfuse.scan(example("GRUCell").to(x), x, h)
    assert output.shape == (*shape[:2], H)
    assert last.equal(h)
