"""One entry for each public op. The test_every_op*.py files hold each entry to every promise that
the ops share; the values themselves are checked against oracles in each family's own tests."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import seqfuse

BATCH, HIDDEN, LABELS, CLASSES = 3, 8, 4, 9


@dataclass(frozen=True)
class Op:
    name: str
    call: Callable
    # (frames, width) -> each input with its batch axis, or with None if it has none
    draw: Callable
    # Of the first floating-point results under autocast: "half", "float", or the "input"'s dtype.
    autocast: tuple = ("float",)
    differentiable: bool = True
    # Where the stock op has no such derivative, ours may refuse.
    may_refuse_higher_order: bool = False

    def inputs(self, device, dtype=torch.float32, frames=13, width=6):
        return [
            x.to(device, dtype) if x.is_floating_point() else x.to(device)
            for x, _ in self.draw(frames, width)
        ]

    def results(self, *inputs):
        results = self.call(*inputs)
        return (results,) if isinstance(results, torch.Tensor) else tuple(results)

    def leaves(self, inputs):
        return [
            x.detach().requires_grad_(self.differentiable and x.is_floating_point()) for x in inputs
        ]

    def step(self, inputs, function=None):
        """The results of `function`, which stands for the op, and then the inputs' gradients."""
        inputs = self.leaves(inputs)
        results = list((function or self.results)(*inputs))
        detached = [result.detach() for result in results]
        if not self.differentiable:
            return detached
        leaves = [x for x in inputs if x.requires_grad]
        # Each result is its own upstream gradient, so a result of zero contributes nothing.
        return detached + list(torch.autograd.grad(results, leaves, detached))


def lengths(longest):
    return torch.tensor([longest // 2, longest - 1, longest]), 0


def frames_first(frames, width):
    return torch.randn(frames, BATCH, width), 1


def recurrent(name, gates, states):
    """One bidirectional layer, as a function of its weights."""

    def draw(frames, width):
        rows = gates * HIDDEN
        shapes = [(rows, width), (rows, HIDDEN), (rows,), (rows,)] * 2
        state = [(torch.randn(2, BATCH, HIDDEN), 1) for _ in range(states)]
        weights = [(torch.randn(shape) / 4, None) for shape in shapes]
        resets = torch.rand(frames, BATCH) < 0.1, 1
        return [frames_first(frames, width), *state, lengths(frames), resets, *weights]

    def call(input, *rest):
        h_0, c_0 = (*rest[:states], None)[:2]
        lengths, resets, *weights = rest[states:]
        options = True, 1, 0.0, True, True, False, False, lengths, resets
        return getattr(torch.ops.seqfuse, name)(input, h_0, c_0, weights, *options)[: 1 + states]

    return Op(name, call, draw, ("half", "half", "float")[: 1 + states])


def decoder_inputs(frames, width):
    return [frames_first(frames, width), lengths(frames)]


def ctc_inputs(frames, width):
    targets = torch.randint(1, width, (BATCH, LABELS)), 0
    target_lengths = lengths(min(LABELS, max(1, frames // 3)))
    return [frames_first(frames, width), targets, lengths(frames), target_lengths]


def output_layer(features, classes=CLASSES):
    return [(torch.randn(classes, features) / features**0.5, None), (torch.randn(classes), None)]


def linear_ctc_inputs(frames, width, classes=CLASSES):
    input, _, *both_lengths = ctc_inputs(frames, width)
    targets = torch.randint(1, CLASSES, (BATCH, LABELS)), 0
    return [input, *output_layer(width, classes), targets, *both_lengths]


def transducer_integers(frames, classes):
    return [(torch.randint(classes - 1, (BATCH, LABELS)), 0), lengths(frames), lengths(LABELS)]


def rnnt_inputs(frames, width):
    return [(torch.randn(BATCH, frames, LABELS + 1, width), 0), *transducer_integers(frames, width)]


def joiner_inputs(frames, width):
    sides = [(torch.randn(BATCH, rows, width), 0) for rows in (frames, LABELS + 1)]
    return [*sides, *output_layer(width), *transducer_integers(frames, CLASSES)]


def string_inputs(frames, _width):
    strings = [(torch.randint(5, (BATCH, n), dtype=torch.int32), 0) for n in (frames, LABELS)]
    return [*strings, lengths(frames), lengths(LABELS)]


def tensors(count):
    return lambda frames, width: [frames_first(frames, width) for _ in range(count)]


def clip(*gradients):
    clipped = [gradient.clone() for gradient in gradients]
    return torch.ops.seqfuse.clip_grad_norm_(clipped, 1.0), *clipped


def clip_shards(*gradients):
    """The two halves of clipping, between which the ranks of a sharded model meet."""
    clipped = [gradient.clone() for gradient in gradients]
    norm, exact_norm = torch.ops.seqfuse._total_norm(clipped, 2.0)
    torch.ops.seqfuse._clip_(clipped, exact_norm, 1.0)
    return norm, *clipped


def images(*height):
    return lambda frames, width: [(torch.randn(BATCH, width, *height, frames), 0)]


def filtered(draw_input, *kernel):
    def draw(frames, width):
        parameters = torch.randn(width, 1, *kernel), torch.randn(width)
        return draw_input(frames, width) + [(parameter, None) for parameter in parameters]

    return draw


def with_options(function, **options):
    return lambda *inputs: function(*inputs, **options)


OPS = [
    recurrent("lstm", gates=4, states=2),
    recurrent("gru", gates=3, states=1),
    recurrent("rnn_tanh", gates=1, states=1),
    recurrent("rnn_relu", gates=1, states=1),
    Op(
        "ctc_loss",
        with_options(seqfuse.ctc_loss, reduction="none"),
        ctc_inputs,
        may_refuse_higher_order=True,
    ),
    Op(
        "linear_ctc_loss",
        with_options(seqfuse.linear_ctc_loss, reduction="none"),
        linear_ctc_inputs,
    ),
    Op(
        "linear_ctc_loss_of_many_classes",
        with_options(seqfuse.linear_ctc_loss, reduction="none"),
        with_options(linear_ctc_inputs, classes=259),
    ),
    Op("rnnt_loss", with_options(seqfuse.rnnt_loss, reduction="none"), rnnt_inputs),
    Op("joint_rnnt_loss", with_options(seqfuse.joint_rnnt_loss, reduction="none"), joiner_inputs),
    Op("ctc_greedy_decode", seqfuse.ctc_greedy_decode, decoder_inputs, differentiable=False),
    Op(
        "ctc_beam_search",
        with_options(seqfuse.ctc_beam_search, beam_width=4),
        decoder_inputs,
        differentiable=False,
    ),
    Op("ctc_align", seqfuse.ctc_align, ctc_inputs, differentiable=False),
    Op("edit_distance", seqfuse.edit_distance, string_inputs, (), differentiable=False),
    Op("l2_loss", seqfuse.l2_loss, tensors(1)),
    Op("l2_loss_of_list", lambda *inputs: seqfuse.l2_loss(inputs), tensors(2)),
    Op("sum", with_options(seqfuse.sum, dim=0), tensors(1)),
    Op("mean", with_options(seqfuse.mean, dim=(0, 2), keepdim=True), tensors(1)),
    Op("vector_norm", with_options(seqfuse.vector_norm, dim=2), tensors(1)),
    Op("mse_loss", with_options(seqfuse.mse_loss, reduction="sum"), tensors(2)),
    Op("clip_grad_norm_", clip, tensors(2), differentiable=False),
    Op("clip_shards", clip_shards, tensors(2), differentiable=False),
    Op(
        "depthwise_conv1d",
        with_options(seqfuse.depthwise_conv1d, padding=(4, 0)),
        filtered(images(), 5),
        ("half",),
    ),
    Op(
        "depthwise_conv2d",
        with_options(seqfuse.depthwise_conv2d, stride=(2, 1), padding=1),
        filtered(images(7), 3, 3),
        ("half",),
    ),
    Op(
        "max_pool1d",
        with_options(seqfuse.max_pool1d, kernel_size=3, stride=1, padding=1),
        images(),
        ("input",),
    ),
    Op(
        "max_pool2d",
        with_options(seqfuse.max_pool2d, kernel_size=3, stride=(2, 1), padding=1),
        images(7),
        ("input",),
    ),
]


def for_each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


every_op = for_each(OPS)
every_differentiable_op = for_each([op for op in OPS if op.differentiable])


def assert_same_bits(got, want):
    torch.testing.assert_close(list(got), list(want), rtol=0, atol=0)


def operator_calls(op, inputs):
    """Maps each torch.ops.seqfuse operator that a step of `op` reaches, whether from Python or
    through the dispatcher, to a copy of its arguments."""
    calls = {}

    def record(_mode, function, _types, args=(), kwargs=None):
        operator = getattr(function, "default", function)
        if getattr(operator, "namespace", None) == "seqfuse" and operator not in calls:
            schema = operator._schema.arguments
            rest = [(kwargs or {}).get(a.name, a.default_value) for a in schema[len(args) :]]
            calls[operator] = tree_map_only(torch.Tensor, copy_of, [*args, *rest])
        return function(*args, **(kwargs or {}))

    class FromPython(TorchFunctionMode):
        __torch_function__ = record

    class FromDispatcher(TorchDispatchMode):
        __torch_dispatch__ = record

    with FromPython():
        op.step(inputs)
    with FromDispatcher():
        op.step(inputs)
    # No mode ever sees a recurrent layer's in-place backward, which takes the same arguments.
    if arguments := calls.get(torch.ops.seqfuse._recurrent_layer_backward.default):
        calls[torch.ops.seqfuse._recurrent_layer_last_backward.default] = arguments
    return calls


def copy_of(tensor):
    return tensor.detach().clone()
