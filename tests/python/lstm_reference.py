"""The LSTM's float64 oracle, and the comparison that every LSTM test makes with it."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import seqfuse
from support import relative_error

# Bounds on ‖got − want‖ / ‖want‖ for any result or gradient. float32 means with TF32 off.
TOLERANCES = {
    torch.float16: 2e-3,
    torch.bfloat16: 1.5e-2,
    torch.float32: 1e-5,
    torch.float64: 1e-12,
}
TF32_TOLERANCE = 2e-3


def tolerance(dtype, device):
    uses_tf32 = torch.device(device).type == "cuda" and torch.backends.cudnn.allow_tf32
    return TF32_TOLERANCE if dtype == torch.float32 and uses_tf32 else TOLERANCES[dtype]


def _direction(x, h, c, weights, valid, cuts, backwards):
    sums = F.linear(x, weights["weight_ih"], weights.get("bias_ih")).unbind()
    outputs = [None] * len(x)
    for t in reversed(range(len(x))) if backwards else range(len(x)):
        if cuts is not None:
            h, c = h.masked_fill(cuts[t + backwards], 0), c.masked_fill(cuts[t + backwards], 0)
        gates = sums[t] + F.linear(h, weights["weight_hh"], weights.get("bias_hh"))
        i, f, g, o = gates.chunk(4, dim=1)
        next_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        next_h = o.sigmoid() * next_c.tanh()
        if "weight_hr" in weights:
            next_h = F.linear(next_h, weights["weight_hr"])
        outputs[t] = next_h.where(valid[t], 0)
        h, c = next_h.where(valid[t], h), next_c.where(valid[t], c)
    return torch.stack(outputs), h, c


def reference_lstm(lstm, parameters, x, hx=None, lengths=None, resets=None):
    """`(output, h_n, c_n)` of a module configured as `lstm`, with the named `parameters`.

    `x` is (T, N, features) and `resets` (T, N), whatever `lstm.batch_first` says.
    """
    steps, batch = x.shape[:2]
    suffixes = ["", "_reverse"] if lstm.bidirectional else [""]
    if hx is None:
        widths = lstm.proj_size or lstm.hidden_size, lstm.hidden_size
        hx = [x.new_zeros(lstm.num_layers * len(suffixes), batch, width) for width in widths]
    reverse = getattr(lstm, "reverse", False)
    if lengths is None and resets is None and not reverse:  # stock float64 is far quicker
        weights = [parameters[name] for name in lstm._flat_weights_names]
        with torch.backends.cudnn.flags(enabled=False):
            return torch.lstm(
                x, hx, weights, lstm.bias, lstm.num_layers, 0.0, True, lstm.bidirectional, False
            )

    lengths = torch.as_tensor([steps] * batch if lengths is None else lengths, device=x.device)
    valid = (torch.arange(steps, device=x.device)[:, None] < lengths)[..., None]
    cuts = None
    if resets is not None:
        cuts = F.pad(resets.to(x.device)[..., None] & valid, (0, 0, 0, 0, 0, 1))
    x, states = x.where(valid, 0), []
    for layer in range(lstm.num_layers):
        outputs = []
        for suffix in suffixes:
            ending = f"_l{layer}{suffix}"
            weights = {
                name.removesuffix(ending): value
                for name, value in parameters.items()
                if name.endswith(ending)
            }
            h, c = hx[0][len(states)], hx[1][len(states)]
            output, *state = _direction(x, h, c, weights, valid, cuts, reverse or bool(suffix))
            outputs.append(output)
            states.append(state)
        x = torch.cat(outputs, dim=2)
    return x, *(torch.stack(parts) for parts in zip(*states, strict=True))


def run_time_first(lstm, x, hx=None, lengths=None, resets=None, packed=False):
    """`(output, h_n, c_n)` of `lstm` (ours or stock) on the arguments of `reference_lstm`."""
    if packed:
        lengths = torch.as_tensor(lengths).cpu()
        output, state = lstm(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
        return pad_packed_sequence(output, total_length=len(x))[0], *state

    def layout(frames):
        return frames.transpose(0, 1) if lstm.batch_first else frames

    extras = {} if lengths is None else {"lengths": lengths}
    if resets is not None:
        extras["resets"] = layout(resets)
    output, state = lstm(layout(x), hx, **extras)
    return layout(output), *state


def oracle_errors(
    lstm, x, hx=None, *, lengths=None, resets=None, packed=False, losses=("output", "h_n", "c_n")
):
    """The relative error of each result and each gradient of `lstm`, by name.

    `x` is time first. Random gradients arrive at the results named in `losses`; with none, the
    module runs under `no_grad`. `packed` passes `x` and `lengths` as a `PackedSequence`. The oracle
    runs on `x`'s device, and an enclosing autocast reaches `lstm`'s forward pass alone.
    """
    given = {"input": x} if hx is None else {"input": x, "h_0": hx[0], "c_0": hx[1]}
    given = {name: tensor.detach().requires_grad_() for name, tensor in given.items()}
    given |= dict(lstm.named_parameters())
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in given.items()}

    def arguments(tensors):
        state = None if hx is None else (tensors["h_0"], tensors["c_0"])
        return tensors["input"], state, lengths, resets

    names = "output", "h_n", "c_n"
    with torch.set_grad_enabled(bool(losses)):
        got = dict(zip(names, run_time_first(lstm, *arguments(given), packed), strict=True))
        want = dict(zip(names, reference_lstm(lstm, exact, *arguments(exact)), strict=True))
    if losses:
        upstream = [torch.randn_like(got[name]) for name in losses]
        trained = [name for name, tensor in given.items() if tensor.requires_grad]
        for results, tensors in (got, given), (want, exact):
            with torch.autocast(x.device.type, enabled=False):
                gradients = torch.autograd.grad(
                    [results[name] for name in losses],
                    [tensors[name] for name in trained],
                    upstream,
                    materialize_grads=True,
                )
            results |= {f"grad_{n}": g for n, g in zip(trained, gradients, strict=True)}
    return {name: relative_error(got[name], want[name]) for name in got}


def check_against_oracle(lstm, x, hx=None, *, bound=None, **options):
    """Asserts that every one of `oracle_errors` is within `bound`, and returns them."""
    if bound is None:
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        bound = tolerance(dtype, x.device)
    errors = oracle_errors(lstm, x, hx, **options)
    too_large = {name: error for name, error in errors.items() if not error <= bound}
    assert not too_large, f"{lstm} on {tuple(x.shape)} {x.dtype}: {too_large} exceed {bound}"
    return errors


def random_state(lstm, batch, dtype=None):
    """An `hx` for `lstm`, of its weights' dtype by default."""
    rows = lstm.num_layers * (1 + lstm.bidirectional)
    weight = lstm.weight_ih_l0
    return tuple(
        torch.randn(rows, batch, width, device=weight.device, dtype=dtype or weight.dtype) / 2
        for width in (lstm.proj_size or lstm.hidden_size, lstm.hidden_size)
    )


def random_problem(
    device,
    dtype,
    steps,
    batch,
    features,
    hidden,
    *,
    state=False,
    ragged=False,
    resets=False,
    packed=False,
    **module_options,
):
    """Keyword arguments for `check_against_oracle` or `oracle_errors`.

    `ragged` draws lengths from [0, T], or [1, T] if `packed`, and fills the padding with NaN.
    """
    lstm = seqfuse.LSTM(features, hidden, device=device, dtype=dtype, **module_options)
    x = torch.randn(steps, batch, features, device=device, dtype=dtype)
    problem = {"lstm": lstm, "x": x, "packed": packed}
    if state:
        problem["hx"] = random_state(lstm, batch)
    if ragged or packed:
        lengths = torch.randint(int(packed), steps + 1, (batch,), device=device)
        lengths[batch // 2] = steps
        x.masked_fill_(
            (torch.arange(steps, device=device)[:, None] >= lengths)[..., None], torch.nan
        )
        problem["lengths"] = lengths
    if resets:
        problem["resets"] = torch.rand(steps, batch, device=device) < 0.2
    return problem
