"""The CTC loss against log_softmax + F.ctc_loss, and alignment and decoding against torchaudio."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

import seqfuse
from harness import (
    DTYPES,
    NO_SLOWER,
    Options,
    Report,
    Row,
    Shape,
    Step,
    argument_parser,
    parse_options,
    relative_error,
)

SHAPES: dict[str, Shape] = {  # T, N, C, labels
    "small": (150, 64, 28, 40),
    "large": (150, 64, 5000, 20),
    "ocr": (400, 32, 128, 60),
    "cjk": (256, 64, 6625, 30),
    "wav2vec": (800, 32, 32, 250),
    "bpe": (500, 32, 1025, 100),
    "long": (4000, 8, 32, 1000),
}
LONGEST = (20_000, 2, 32, 1000)
HOUR = (180_000, 1, 32, 50_000)


def draw_shape(generator: random.Random) -> Shape:
    def size(least: int, most: int) -> int:
        return round(math.exp(generator.uniform(math.log(least), math.log(most))))

    while True:
        steps, batch, classes = size(12, 12_000), size(1, 1024), size(28, 50_000)
        labels = size(1, steps // 2) - 1
        budget = 2**28 if torch.cuda.is_available() else 2**23
        if steps * batch * (classes + 6 * labels) < budget:
            return steps, batch, classes, labels


@dataclass(frozen=True)
class Batch:
    logits: Tensor
    targets: Tensor
    frames: Tensor
    counts: Tensor

    @staticmethod
    def random(shape: Shape, device: torch.device, dtype: torch.dtype = torch.float) -> "Batch":
        steps, batch, classes, labels = shape
        return Batch(
            torch.randn(steps, batch, classes, device=device, dtype=dtype, requires_grad=True),
            torch.randint(1, classes, (batch, labels), device=device),
            torch.full((batch,), steps, device=device),
            torch.full((batch,), labels, device=device),
        )

    def gradient(self) -> Tensor:
        loss = seqfuse.ctc_loss(self.logits, self.targets, self.frames, self.counts)
        return torch.autograd.grad(loss, self.logits)[0]

    def align(self) -> seqfuse.ctc.CTCAlignment:
        return seqfuse.ctc_align(self.logits, self.targets, self.frames, self.counts)

    def stock_steps(self, dtype: torch.dtype = torch.float) -> "list[partial[Tensor]]":
        """PyTorch's own kernels, then cuDNN's, which it picks for int32 targets on the host."""
        logits = self.logits.double() if dtype == torch.double else self.logits
        lengths = self.frames.tolist(), self.counts.tolist()

        def gradient(targets: Tensor) -> Tensor:
            loss = F.ctc_loss(logits.log_softmax(2, dtype=dtype), targets, *lengths)
            return torch.autograd.grad(loss, logits)[0]

        steps = [partial(gradient, self.targets)]
        if logits.is_cuda and dtype == torch.float and 0 < self.targets.shape[1] < 256:
            steps.append(partial(gradient, self.targets.flatten().int().cpu()))
        return steps


def peaked_log_probs(shape: Shape, device: torch.device) -> Tensor:
    """Like a trained model's: mostly a confident blank, and now and then a close second."""
    steps, batch, classes, labels = shape
    logits = torch.randn(steps, batch, classes, device=device)
    tokens = torch.randint(1, classes, (steps, batch, 2), device=device)
    tokens[..., 0] *= torch.rand(steps, batch, device=device) < labels / steps
    margins = torch.rand(steps, batch, 2, device=device) * 6 + math.log(classes)
    margins[..., 0] += 3
    return logits.scatter_add_(2, tokens, margins).log_softmax(2)


def measure_loss(report: Report, options: Options, group: str, name: str, batch: Batch) -> None:
    timer, on_gpu = options.timer, options.device.type == "cuda"
    stock, want = batch.stock_steps(), batch.stock_steps(torch.double)[0]()
    details = {
        "error": relative_error(batch.gradient(), want),
        "peer_error": relative_error(stock[0](), want),
        "MiB": timer.peak_memory(batch.gradient),
        "peer_MiB": min(timer.peak_memory(step) or 0 for step in stock) or None,
    }
    ours, peer = timer.kernel_time(batch.gradient), min(map(timer.kernel_time, stock))
    report.add(Row(group, name, ours, peer, 4 if on_gpu and name in SHAPES else NO_SLOWER, details))
    if on_gpu and batch.logits.dtype == torch.float:
        ours, peer = timer.wall_time(batch.gradient), min(map(timer.wall_time, stock))
        report.add(Row(f"{group}, eager", name, ours, peer))


def measure_alignment(report: Report, options: Options) -> None:
    from torchaudio.functional import forced_align

    batch = Batch.random(SHAPES["wav2vec"], options.device)
    log_probs = batch.logits.detach().log_softmax(2).transpose(0, 1).contiguous()

    def peer(scores: Tensor, targets: Tensor) -> Tensor:  # it takes one sequence at a time
        pairs = zip(scores.split(1), targets.split(1), strict=True)
        return torch.cat([forced_align(*pair)[0] for pair in pairs])

    steps: list[Step] = [
        partial(peer, log_probs.to(device), batch.targets.to(device))
        for device in {options.device, torch.device("cpu")}
    ]
    agreement = batch.align().path.cpu() == peer(log_probs.cpu(), batch.targets.cpu())
    ours, best = options.timer.wall_time(batch.align), min(map(options.timer.wall_time, steps))
    details: dict[str, float | None] = {"same_frames": float(agreement.double().mean())}
    if log_probs.is_cuda:
        hour = Batch.random(HOUR, options.device)
        details["hour_ms"] = options.timer.wall_time(hour.align) / 1000
        details["hour_MiB"] = options.timer.peak_memory(hour.align)
    report.add(Row("alignment", "wav2vec", ours, best, 200 if log_probs.is_cuda else None, details))


def measure_greedy(report: Report, options: Options) -> None:
    logits = Batch.random(SHAPES["cjk"], options.device).logits.detach()
    timer = options.timer
    ours = timer.device_time(lambda: seqfuse.ctc_greedy_decode(logits))
    reading = min(timer.device_time(logits.sum), logits.nbytes / timer.copy_bandwidth())
    goal = round(1 / 1.3, 2) if logits.is_cuda else None
    report.add(Row("greedy against one read", "cjk", ours, reading, goal))


def measure_beam_search(report: Report, options: Options, name: str, width: int) -> None:
    from torchaudio.models.decoder import cuda_ctc_decoder

    steps, batch, classes, _ = SHAPES[name]
    log_probs = peaked_log_probs(SHAPES[name], options.device)
    search = partial(seqfuse.ctc_beam_search, log_probs, beam_width=width)
    decoder = cuda_ctc_decoder(list(map(str, range(classes))), 1, width, blank_skip_threshold=1)
    frames = torch.full((batch,), steps, dtype=torch.int32, device=options.device)
    peer = partial(decoder, log_probs.transpose(0, 1).contiguous(), frames)
    same = [
        row[row >= 0].tolist() == list(map(int, theirs[0].tokens))
        for row, theirs in zip(search().tokens[:, 0].cpu(), peer(), strict=True)
    ]
    times = options.timer.wall_time(search), options.timer.wall_time(peer)
    details = {"same_texts": sum(same) / batch}
    report.add(Row("beam search", f"{name}, width {width}", *times, 2, details))


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(argument_parser(__doc__, "T,N,C,labels"), argv)
    report, on_gpu = Report("ctc", options), options.device.type == "cuda"
    shapes = options.shapes(SHAPES, draw_shape)
    for dtype in options.dtypes or (["fp32", "fp16"] if on_gpu else ["fp32"]):
        for name, shape in shapes.items():
            batch = Batch.random(shape, options.device, DTYPES[dtype])
            measure_loss(report, options, f"{dtype} loss", name, batch)

    if shapes == SHAPES:
        measure_loss(report, options, "T=20,000", "loss", Batch.random(LONGEST, options.device))
        measure_greedy(report, options)
        if find_spec("torchaudio"):
            measure_alignment(report, options)
            for name in ["wav2vec", "bpe"] if on_gpu else []:
                for width in (8, 32):
                    measure_beam_search(report, options, name, width)
        else:
            print("Install torchaudio to compare alignment and beam search.")
    report.finish({"fp32 loss": 8 if on_gpu else 10, "fp32 loss, eager": 4})


if __name__ == "__main__":
    main()
