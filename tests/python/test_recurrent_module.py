"""Our recurrent modules as stand-ins for the stock ones."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence

import seqfuse
from recurrent_reference import (
    as_hx,
    check_against_oracle,
    every_cell,
    make_layer,
    random_problem,
    random_state,
    rotating_cells,
    run_time_first,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def cudnn_may_copy_weights():
    """A mark would not do: the file's own takes precedence."""
    warnings.filterwarnings("ignore", "RNN module weights")


def pair(cell, device, *arguments, **options):
    """Our module and the stock one, each made from the same seed."""
    modules = []
    for library in seqfuse, nn:
        torch.manual_seed(1)
        options |= {"library": library, "device": device, "dtype": torch.float64}
        modules.append(make_layer(cell, *arguments, **options))
    return modules


def sequences(device, *shape):
    return torch.randn(*shape, device=device, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lstm", (True, True, 0.25, True, 2)),
        ("gru", (False, True, 0.25, True)),
        ("rnn", ("relu", True, True, 0.25, True)),
        ("rnn", ()),
    ],
)
def test_parameters_are_those_of_the_stock_module(device, name, arguments):
    ours, stock = pair(name, device, 3, 5, 2, *arguments)
    assert isinstance(ours, type(stock))
    assert (repr(ours), ours.mode) == (f"seqfuse.{stock}", stock.mode)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert all(map(torch.equal, ours.parameters(), stock.parameters()))
    ours.flatten_parameters()
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@every_cell
def test_copies_keep_the_direction(device, clone, cell):
    layer, x = (
        make_layer(cell, 3, 5, reverse=True, device=device),
        torch.randn(4, 2, 3, device=device),
    )
    other = clone(layer)
    assert repr(other) == f"seqfuse.{type(layer).__name__}(3, 5, reverse=True)"
    assert torch.equal(other(x)[0], layer(x)[0])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [(), (4,)])
@every_cell
def test_batched_and_unbatched_input(device, batch_first, batch, cell):
    ours, stock = pair(cell, device, 3, 5, 2, batch_first=batch_first, bidirectional=True)
    x = sequences(device, *((*batch, 6) if batch_first else (6, *batch)), 3)
    hx = as_hx([sequences(device, 4, *batch, 5) for _ in range(1 + (cell == "lstm"))])
    torch.testing.assert_close(ours(x, hx), stock(x, hx))
    torch.testing.assert_close(ours(x), stock(x))


@every_cell
def test_unbatched_input_with_lengths_and_resets(device, cell):
    ours, stock = pair(cell, device, 3, 5, batch_first=True)
    x = sequences(device, 6, 3)
    output, state = ours(x, lengths=[5], resets=torch.arange(6) == 2)
    torch.testing.assert_close((output[2:5], state), stock(x[2:5]))


@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [3, 1, 5, 3]])
@every_cell
def test_packed_input(device, lengths, cell):
    ours, stock = pair(cell, device, 3, 5, 2, batch_first=True, bidirectional=True)
    x = pack_sequence([sequences(device, n, 3) for n in lengths], enforce_sorted=lengths[0] == 5)
    hx = as_hx(random_state(ours, 4))
    assert type(ours(x)[0]) is type(x)
    torch.testing.assert_close(ours(x, hx), stock(x, hx))
    torch.testing.assert_close(ours(x), stock(x))


@every_cell
def test_streaming_equals_one_call(device, cell):
    ours, stock = pair(cell, device, 3, 5, 2)
    x, state, outputs = sequences(device, 6, 2, 3), None, []
    for frame in x.split(1):
        output, state = ours(frame, state)
        outputs.append(output)
    torch.testing.assert_close((torch.cat(outputs), state), stock(x))


@every_cell
def test_dropout_is_pytorchs_and_only_between_layers_in_training(device, cell):
    ours, stock = pair(cell, device, 5, 5, 2, dropout=0.5)
    first, second = (pair(cell, device, 5, 5)[1] for _ in range(2))
    for depth, module in enumerate([first, second]):
        module.load_state_dict({n: getattr(ours, f"{n[:-1]}{depth}") for n in module.state_dict()})
    x = sequences(device, 6, 4, 5)
    torch.manual_seed(2)
    got, _ = ours(x)
    torch.manual_seed(2)
    torch.testing.assert_close(got, second(nn.functional.dropout(first(x)[0], 0.5))[0])
    torch.testing.assert_close(ours.eval()(x), stock.eval()(x))
    check_against_oracle(ours, x)


@every_cell
def test_replaced_weights_are_used(device, cell):
    ours, stock = pair(cell, device, 3, 5)
    x, raw = sequences(device, 4, 2, 3), ours.weight_hh_l0
    del ours.weight_hh_l0
    for _ in range(2):
        mask = torch.rand_like(raw) < 0.5
        ours.weight_hh_l0 = raw * mask
        stock.weight_hh_l0.detach().copy_(raw.detach() * mask)
        (got,) = torch.autograd.grad(ours(x)[0].sum(), raw)
        (want,) = torch.autograd.grad(stock(x)[0].sum(), stock.weight_hh_l0)
        torch.testing.assert_close(got, want * mask)


def write_one_entry(layer, weight):
    layer._flat_weights[1] = weight


def write_a_new_list(layer, weight):
    layer._flat_weights = [layer.weight_ih_l0, weight, *layer._flat_weights[2:]]


def write_in_place_of_a_deleted_parameter(layer, weight):
    layer._parameters.pop("weight_hh_l0", None)
    layer._flat_weights[1] = weight


def write_an_attribute(layer, weight):
    layer._parameters.pop("weight_hh_l0", None)
    layer.weight_hh_l0 = weight


def write_among_the_parameters(layer, weight):
    layer._parameters["weight_hh_l0"] = weight


@pytest.mark.usefixtures("cudnn_may_copy_weights")
@rotating_cells(
    write=[
        write_one_entry,
        write_a_new_list,
        write_in_place_of_a_deleted_parameter,
        write_an_attribute,
        write_among_the_parameters,
    ],
)
def test_weight_drop_however_it_is_written(device, write, cell):
    modules, x, results = pair(cell, device, 3, 5), sequences(device, 4, 2, 3), []
    masks = sequences(device, 3, *modules[0].weight_hh_l0.shape) > 0
    for layer in modules:
        layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
        raw, outputs = nn.Parameter(layer.weight_hh_l0.detach().clone()), [layer(x)[0]]
        for mask in masks:
            write(layer, raw * mask)
            outputs += [layer(x)[0], layer(-x)[0]]
        results.append((outputs, torch.autograd.grad(sum(outputs).sum(), raw)))
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("cudnn_may_copy_weights")
@every_cell
def test_a_written_weight_lasts_as_long_as_in_the_stock_module(device, cell):
    modules, x = pair(cell, device, 3, 5), sequences(device, 4, 2, 3)
    bias = torch.randn_like(modules[0].bias_ih_l0)
    for then in [
        lambda layer: None,
        lambda layer: layer.to(device),
        lambda layer: setattr(layer, "bias_ih_l0", nn.Parameter(bias.clone())),
        lambda layer: torch.func.functional_call(layer, {"bias_hh_l0": bias.clone()}, x),
    ]:
        for layer in modules:
            layer._flat_weights[1] = 2 * layer.weight_hh_l0.detach()
            then(layer)
        torch.testing.assert_close(*(layer(x) for layer in modules))


@every_cell
def test_weight_norm_and_functional_call(device, cell):
    ours, stock = pair(cell, device, 3, 5)
    x = sequences(device, 4, 2, 3)
    doubled = {"weight_hh_l0": 2 * stock.weight_hh_l0}
    called = torch.func.functional_call(ours, doubled, (x,))
    parametrizations.weight_norm(ours, "weight_hh_l0")
    torch.testing.assert_close(ours(x), stock(x))

    magnitude = ours.parametrizations.weight_hh_l0.original0
    magnitude.detach().mul_(2)
    stock.weight_hh_l0.detach().mul_(2)
    torch.testing.assert_close((ours(x), called), (stock(x), stock(x)))
    ours(x)[0].sum().backward()
    assert magnitude.grad.any()


@every_cell
@pytest.mark.parametrize("library", [seqfuse, nn])
def test_a_weight_normed_module_can_be_copied(device, library, cell):
    layer = parametrizations.weight_norm(make_layer(cell, 3, 5, library=library), "weight_hh_l0")
    layer.to(device, torch.float64)  # the stock `to` caches the weights
    if library is nn:
        seqfuse.convert(layer)
    x = sequences(device, 4, 2, 3)
    want = layer(x)
    want[0].sum().backward()
    assert torch.equal(copy.deepcopy(layer)(x)[0], want[0])
    torch.testing.assert_close(
        copy.deepcopy(seqfuse.revert(layer)).cpu()(x.cpu())[0], want[0].cpu()
    )


@pytest.mark.parametrize("frozen", ["bias", "weight", "_l0", "_l"])
@every_cell
def test_frozen_parameters(device, frozen, cell):
    problem = random_problem(device, torch.float64, 4, 2, 3, 5, cell=cell, num_layers=2, state=True)
    for name, parameter in problem["layer"].named_parameters():
        parameter.requires_grad_(frozen not in name)
    check_against_oracle(**problem)


@pytest.mark.parametrize("wanted", range(5))
@every_cell
def test_one_gradient_alone(device, wanted, cell):
    ours, stock = pair(cell, device, 3, 5)
    inputs = [sequences(device, 4, 2, 3), *random_state(ours, 2)]
    gradients = []
    for layer in (ours, stock):
        leaf = [*inputs[:2], inputs[-1], layer.bias_ih_l0, layer.bias_hh_l0][
            wanted
        ].requires_grad_()
        gradients.append(
            torch.autograd.grad(run_time_first(layer, inputs[0], inputs[1:])[0].sum(), leaf)
        )
    torch.testing.assert_close(*gradients)


@every_cell
def test_the_output_may_be_overwritten_before_backward(device, cell):
    x = sequences(device, 4, 2, 3).requires_grad_()
    ours, stock = pair(cell, device, 3, 5)
    got = torch.autograd.grad(ours(x)[0].relu_().sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(stock(x)[0].relu().sum(), x))


@every_cell
def test_one_layer_is_one_autograd_node_also_under_autocast(device, cell):
    layer = make_layer(cell, 3, 5, bidirectional=True, device=device)
    with torch.autocast(device.type):
        x = torch.randn(4, 2, 3, device=device)
        output, *state = run_time_first(layer, x, random_state(layer, 2))
    assert all(part.grad_fn is output.grad_fn for part in state)
    leaves = [node.variable for node, _ in output.grad_fn.next_functions if node]
    assert list(map(id, leaves)) == list(map(id, layer.parameters()))


def test_meta_tensors():
    layer = seqfuse.LSTM(3, 5, 2, bidirectional=True, proj_size=2, device="meta")
    output, (h_n, c_n) = layer(torch.empty(6, 7, 3, device="meta"), lengths=range(7))
    assert (output.shape, h_n.shape, c_n.shape) == ((6, 7, 4), (4, 7, 2), (4, 7, 5))
    output.sum().backward()
    assert layer.weight_hr_l1.grad.shape == (2, 5)


def test_a_pipelined_stack_has_shapes_for_compiled_autograd():
    weights = list(seqfuse.GRU(3, 5, 2, device="meta").parameters())
    x = torch.empty(6, 7, 3, device="meta")
    layout = None, None, None, True, False, False, x.dtype, x.dtype, [], False
    results = torch.ops.seqfuse._recurrent_layer("gru", x, None, None, weights, *layout, True)
    assert (results[0].shape, results[1].shape) == ((6, 7, 5), (2, 7, 5))
    gradients = torch.autograd.grad(results[0].sum(), weights)
    assert [gradient.shape for gradient in gradients] == [weight.shape for weight in weights]


@pytest.mark.parametrize("kind", [seqfuse.GRU, seqfuse.RNN])
def test_meta_tensors_of_a_single_state(kind):
    layer = kind(3, 5, 2, bidirectional=True, device="meta")
    output, h_n = layer(torch.empty(6, 7, 3, device="meta"), lengths=range(7))
    assert (output.shape, h_n.shape) == ((6, 7, 10), (4, 7, 5))
    output.sum().backward()
    assert layer.weight_hh_l1.grad.shape == layer.weight_hh_l1.shape
