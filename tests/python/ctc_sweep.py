"""Runs every CTC kernel on small, awkward shapes, for compute-sanitizer."""

import torch

import seqfuse
from ctc_reference import loss_and_gradient, random_problem
from seqfuse import _plans

CASES = [
    (21, 3, 29, 9, torch.float),
    (90, 2, 301, 70, torch.half),
    (330, 2, 9, 270, torch.double),
    (16, 2, 4201, 0, torch.bfloat16),
    (0, 2, 3, 0, torch.float),
    (8, 2, 40, 31, torch.float),
]


def main():
    for case in CASES:
        logits, targets, frames, counts = problem = random_problem("cuda", *case)
        for normalize in (True, False):
            loss_and_gradient(*problem, normalize=normalize)
        seqfuse.ctc_loss(logits, targets[targets >= 0].cpu(), frames.cpu(), counts.cpu())
        seqfuse.ctc_align(*problem)
        best = seqfuse.ctc_greedy_decode(logits, frames)
        seqfuse.edit_distance(best.tokens, targets, best.lengths, counts)
        seqfuse.ctc_beam_search(logits[:12], nbest=2)
        with _plans.forced("ctc_beam_search", "global", warps=1):
            seqfuse.ctc_beam_search(logits[:6], beam_width=40)
        labels = ["", " ", *map(str, range(logits.shape[2] - 2))]
        for unit, strategy in ("word", ""), ("token", "global"):
            lm = seqfuse.NGramModel.estimate([labels[2:]], 3)
            decoder = seqfuse.CTCDecoder(labels, lm=lm, lm_unit=unit, lexicon=labels[2:9])
            with _plans.forced("ctc_decoder", strategy):
                decoder(logits[:12], frames.clamp(max=12))
    logits, targets, *lengths = random_problem("cuda", 51, 3, 301, 35)
    logits[:, :, targets[0, 0]] = -1e9  # on every path
    with _plans.forced("ctc_loss", warps=1):
        loss_and_gradient(logits, targets, *lengths)
    loss_and_gradient(logits, targets, *lengths)
    seqfuse.ctc_loss(logits, targets, *lengths)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
    print("swept")
