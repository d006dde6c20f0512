"""What the convolutions and the poolings share."""

from collections.abc import Sequence

Size = int | Sequence[int]


def as_list(size: Size) -> Sequence[int]:
    """The operators take one integer for all dimensions, or one for each, but always in a list."""
    return [size] if isinstance(size, int) or not isinstance(size, Sequence) else size
