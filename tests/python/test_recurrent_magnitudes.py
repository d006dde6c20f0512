"""A ReLU's state and a GRU's h_0 are not within [-1, 1], and may have any size."""

from contextlib import nullcontext

import pytest
import torch

from recurrent_reference import (
    check_against_oracle,
    random_problem,
    reference_layer,
    run_time_first,
    tolerance,
)
from recurrent_strategies import (
    STRATEGIES_OF_EQUAL_LENGTHS,
    TENSOR_CORE_DTYPES,
    has_persistent_forward,
    strategy_forced,
)

HIDDEN = 40
ON_THE_GPU = [
    *[
        (strategy, dtype, True)
        for strategy in [*STRATEGIES_OF_EQUAL_LENGTHS, "streamed"]
        for dtype in TENSOR_CORE_DTYPES
    ],
    *[(name, torch.float32, False) for name in STRATEGIES_OF_EQUAL_LENGTHS if name != "throughput"],
    ("scaled", torch.float32, True),
]


class Setting:
    """A device, a dtype and, on the GPU, a strategy."""

    def __init__(self, strategy, dtype):
        self.strategy, self.dtype = strategy, dtype
        self.device = "cpu" if strategy == "cpu" else "cuda"
        # Sums of a few such values neither overflow nor lose bits to underflow.
        self.smallest = 2.0**-10 if dtype == torch.float16 else 2.0**-100
        self.largest = torch.finfo(dtype).max / 16

    def problem(self, cell, steps, batch=9, **options):
        sizes = steps, batch, 8, HIDDEN
        return random_problem(self.device, self.dtype, *sizes, cell=cell, state=True, **options)

    def forced(self, cell):
        if self.strategy == "cpu":
            return nullcontext()
        if self.strategy == "scaled":
            return strategy_forced("stepwise", cell=cell, scaled=1)
        if self.strategy == "streamed":
            return strategy_forced("streamed", "forward", cell=cell)
        only = None if has_persistent_forward(cell, self.dtype, HIDDEN) else "backward"
        return strategy_forced(self.strategy, only, cell=cell)

    def frame_errors(self, cell, problem):
        """The relative error of each frame of the output, in units of the tolerance."""
        layer, x, (h_0,) = problem["layer"], problem["x"], problem["hx"]
        with self.forced(cell):
            got = run_time_first(**problem)[0]
            got.backward(torch.zeros_like(got))
        exact = {name: weight.double() for name, weight in layer.state_dict().items()}
        want = reference_layer(
            layer, exact, x.double(), (h_0.double(),), None, problem.get("resets")
        )[0]
        errors = (got.detach().double() - want).norm(dim=2) / want.norm(dim=2)
        return errors / tolerance(self.dtype, self.device)


@pytest.fixture(
    params=[
        *[("cpu", dtype, True) for dtype in TENSOR_CORE_DTYPES],
        *[pytest.param(entry, marks=pytest.mark.cuda) for entry in ON_THE_GPU],
    ],
    ids=lambda entry: f"{entry[0]}-{entry[1]}{'' if entry[2] else '-exact'}",
)
def setting(request):
    strategy, dtype, allow_tf32 = request.param
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
        yield Setting(strategy, dtype)


def test_a_relu_state_and_its_gradients(setting):
    for size, loss_scale in (setting.smallest, 1.0), (setting.largest, 1 / 64):
        problem = setting.problem("rnn_relu", 4, bias=False, resets=True, bidirectional=True)
        problem["x"].mul_(size)
        problem["hx"][0].mul_(size)
        with setting.forced("rnn_relu"):
            check_against_oracle(**problem, loss_scale=loss_scale)


def test_each_sequence_of_a_relu_has_its_own_size(setting):
    problem = setting.problem("rnn_relu", 4, bias=False)
    sizes = [setting.smallest, setting.largest, 1.0] * 3
    for tensor in problem["x"], problem["hx"][0]:
        tensor.mul_(tensor.new_tensor(sizes)[:, None])
    assert setting.frame_errors("rnn_relu", problem).max() < 2


def test_a_gru_state_and_its_gradients(setting):
    """The recurrent weights shrink as h_0 grows, or a gate would hang on its sum's last bit."""
    for size in setting.smallest, 5.0, 1 / setting.smallest:
        problem = setting.problem("gru", 4, resets=True, bidirectional=True)
        problem["hx"][0].mul_(size)
        for weight in problem["layer"].weight_hh_l0, problem["layer"].weight_hh_l0_reverse:
            weight.detach().div_(max(size, 1))
        with setting.forced("gru"):
            check_against_oracle(**problem, loss_scale=1 / max(size, 1))


@pytest.mark.parametrize("layout", ["ragged", "packed"])
def test_a_few_large_gru_states_among_sequences_of_any_length(setting, layout):
    if setting.strategy == "direct":
        pytest.skip("takes equal lengths alone")
    problem = setting.problem("gru", 4, batch=19, bidirectional=True, **{layout: True})
    size = 2**5 if setting.dtype == torch.float16 else 2**14
    problem["hx"][0][0, ::3] *= size
    problem["hx"][0][1, ::4] *= size
    for weight in problem["layer"].weight_hh_l0, problem["layer"].weight_hh_l0_reverse:
        weight.detach().div_(size)
    with setting.forced("gru"):
        check_against_oracle(**problem)


def test_a_gru_holds_the_largest_number(setting):
    problem = setting.problem("gru", 3)
    layer, (h_0,) = problem["layer"], problem["hx"]
    layer.weight_hh_l0.detach().zero_()
    layer.bias_hh_l0.detach().view(3, -1)[1] = 200
    h_0.sign_().mul_(min(torch.finfo(setting.dtype).max, 3.4e38))  # TF32 rounds any more to inf
    assert setting.frame_errors("gru", problem).max() < 1


@pytest.mark.parametrize("cell", ["gru", "rnn_relu"])
def test_outputs_are_accurate_once_a_large_state_is_forgotten(setting, cell):
    """The state loses three bits a step, or all of them at a reset."""
    steps = 14 if setting.dtype == torch.float16 else 52
    problem = setting.problem(cell, steps, batch=3)
    layer, (h_0,) = problem["layer"].requires_grad_(False), problem["hx"]
    h_0[:, 1:] *= setting.largest
    if cell == "gru":
        for parameter in layer.parameters():
            parameter[HIDDEN : 2 * HIDDEN] = -1 if parameter.dim() == 1 else 0
        layer.weight_hh_l0[:HIDDEN] = 0
    else:  # with mixed signs, rounding errors would grow from step to step
        layer.weight_hh_l0.abs_().div_(25)
        h_0.abs_()
    layer.requires_grad_()
    errors = setting.frame_errors(cell, problem)
    assert errors.max() < 5 and errors[-4:].max() < 2 and errors[:, 0].max() < 2

    resets = torch.zeros(4, 3, dtype=torch.bool, device=setting.device)
    resets[2] = True
    errors = setting.frame_errors(cell, problem | {"x": problem["x"][:4], "resets": resets})
    assert errors.max() < 2
