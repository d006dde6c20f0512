"""Runs every transducer kernel on small, awkward shapes. Its argument is the sanitizer's tool."""

import sys

import torch

import seqfuse
from seqfuse import _plans
from support import DTYPES
from transducer_reference import random_joiner, random_logits, with_gradients


def sweep(tool):
    for dtype, (features, classes) in zip(
        DTYPES, [(16, 301), (21, 9), (40, 33), (5, 4)], strict=True
    ):
        logits, integers = random_logits(3, 9, 5, classes)
        with_gradients(seqfuse.rnnt_loss, [logits.to("cuda", dtype)], *integers)
        floats, integers = random_joiner(3, 23, 37, features, classes)
        # On Hopper, racecheck itself fails on any of cuBLAS's half-precision products.
        is_widened = tool == "racecheck" and dtype.itemsize == 2
        floats = [x.to("cuda", torch.float32 if is_widened else dtype) for x in floats]
        for where, rows in ("cuda", 2**20), ("cpu", 192):
            integers = [x.to(where) for x in integers]
            with _plans.forced("joint_rnnt_loss", rows=rows):
                with_gradients(seqfuse.joint_rnnt_loss, floats, *integers, dropout=0.1)
        frames = floats[0].transpose(0, 1)
        with _plans.forced("linear_ctc_loss", "fused"):
            with_gradients(seqfuse.linear_ctc_loss, [frames, *floats[2:]], *integers, classes - 1)
    torch.cuda.synchronize()


if __name__ == "__main__":
    sweep(sys.argv[1])
    print("swept")
