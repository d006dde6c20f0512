"""Loads the compiled library, which registers `torch.ops.seqfuse`."""

import torch  # noqa: F401  (its libraries must be loaded first)

from seqfuse import _C  # noqa: F401
