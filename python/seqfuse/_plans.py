"""Forces and reads the kernels' plans, for tests and tuning. Both act on the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

from seqfuse import _C


@contextmanager
def forced(op: str, strategy: str = "", **values: int) -> Iterator[None]:
    """Makes `op`'s planner take `strategy` and the named tuning values."""
    _C.set_plan_overrides(op, strategy, values)
    try:
        yield
    finally:
        _C.set_plan_overrides(op, "", {})


@contextmanager
def recorded() -> Iterator[list[str]]:
    """Gives a list that, once the block ends, describes each plan that ran in it."""
    plans: list[str] = []
    _C.start_recording_plans()
    try:
        yield plans
    finally:
        plans.extend(_C.stop_recording_plans())
