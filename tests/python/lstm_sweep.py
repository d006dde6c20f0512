"""Small runs of each GPU strategy of the LSTM, for compute-sanitizer to watch."""

import torch

from lstm_reference import random_problem, run_time_first
from lstm_strategies import STRATEGIES, strategy_forced

# Odd sizes throughout, so that no buffer ends on a convenient boundary.
CASES = [
    (torch.float16, 37, {"ragged": True, "resets": True, "bidirectional": True}),
    (torch.float32, 301, {"packed": True}),
    (torch.bfloat16, 19, {"reverse": True}),
    (torch.float16, 45, {"ragged": True, "proj_size": 7}),
]


def sweep():
    for strategy in STRATEGIES:
        wide = [] if strategy == "cluster" else [(torch.float16, 1601, {})]
        for dtype, hidden, options in CASES + wide:
            problem = random_problem("cuda", dtype, 3, 11, 5, hidden, state=True, **options)
            with strategy_forced(strategy, tiles=2):
                results = run_time_first(**problem)
                torch.autograd.backward(results, [torch.ones_like(result) for result in results])
            assert problem["lstm"].weight_hh_l0.grad.isfinite().all()


if __name__ == "__main__":
    sweep()
    print("swept")
