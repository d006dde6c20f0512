"""Small runs of each GPU strategy of each cell, for compute-sanitizer to watch."""

import itertools

import torch

from recurrent_reference import CELLS, random_problem, run_time_first
from recurrent_strategies import STRATEGIES, strategy_forced

# Odd sizes throughout, so that no buffer ends on a convenient boundary.
CASES = [
    (torch.float16, 37, {"ragged": True, "resets": True, "bidirectional": True}),
    (torch.float32, 101, {"packed": True}),
    (torch.bfloat16, 19, {"reverse": True}),
]


# Kernels that the cases above do not reach: strategy, dtype, hidden size and further choices.
OTHERS = [
    ("cluster", torch.float32, 301, {"units": 32}),
    ("polled", torch.float32, 301, {"units": 16}),
    ("polled", torch.float16, 1601, {}),
    ("polled", torch.float16, 1101, {"units": 24}),
    ("polled", torch.float16, 301, {"units": 32}),
    ("polled", torch.float32, 301, {"units": 32}),
    ("cluster", torch.float32, 301, {"units": 48}),
    ("cluster", torch.float32, 301, {"members": 2}),
    ("polled", torch.float16, 301, {"members": 3}),
    ("throughput", torch.float16, 301, {"members": 32, "fused_input": 0}),
    ("throughput", torch.float32, 141, {"members": 16, "fused_input": 1}),
    ("throughput", torch.bfloat16, 141, {"members": 24, "fused_input": 1}),
    ("streamed", torch.float16, 141, {"members": 64}),
    ("streamed", torch.float32, 37, {"members": 16}),
    ("stepwise", torch.float32, 37, {"scaled": 1}),
]


def train(cell, strategy, dtype, hidden, options, choices, steps=3):
    problem = random_problem("cuda", dtype, steps, 11, 5, hidden, cell=cell, state=True, **options)
    only = "forward" if choices or strategy == "single" else None
    with strategy_forced(strategy, only, cell=cell, tiles=2, **choices):
        results = run_time_first(**problem)
        sum(result.square().sum() for result in results).backward()
    assert problem["layer"].weight_hh_l0.grad.isfinite().all()


def sweep():
    for cell, strategy, case in itertools.product(CELLS, STRATEGIES, CASES):
        train(cell, strategy, *case, {})
    for strategy in STRATEGIES:
        if strategy not in {"fused", "throughput"}:
            train("lstm", strategy, torch.float16, 45, {"ragged": True, "proj_size": 7}, {})
    for cell, (strategy, dtype, hidden, choices) in zip(itertools.cycle(CELLS), OTHERS):
        train(cell, strategy, dtype, hidden, {"bidirectional": True}, choices)
    for cell in CELLS:
        train(cell, "direct", torch.float16, 301, {"resets": True, "bidirectional": True}, {})
        train(cell, "single", torch.float16, 301, {"resets": True}, {}, steps=1)


if __name__ == "__main__":
    sweep()
    print("swept")
