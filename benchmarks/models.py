"""One training step of other people's models, before and after `seqfuse.convert`.

A step is forward, backward and a fused SGD update. Half precision means autocast.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor, nn

import seqfuse
from harness import DTYPES, Report, Row, Step, argument_parser, can_import, parse_options


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: tuple[Tensor, ...]

    def output(self, model: nn.Module) -> Tensor:
        """The first result of `model`, which is `self.model` or a copy of it."""
        results = model(*self.inputs)
        first: Tensor = results if isinstance(results, Tensor) else results[0]
        return first


def ragged(batch: int, longest: int) -> Tensor:
    return torch.linspace(longest, longest // 2, batch).long()


def conformer(batch: int, frames: int = 500, width: int = 512, layers: int = 4) -> Workload:
    from torchaudio.models import Conformer

    model = Conformer(width, 8, 4 * width, layers, depthwise_conv_kernel_size=31)
    return Workload(model, (torch.randn(batch, frames, width), ragged(batch, frames)))


def tacotron2(batch: int, tokens: int = 160, frames: int = 40, **sizes: int) -> Workload:
    from torchaudio.models import Tacotron2

    text = torch.randint(148, (batch, tokens)), ragged(batch, tokens)
    spectrogram = torch.randn(batch, 80, frames), ragged(batch, frames)
    return Workload(Tacotron2(**sizes), (*text, *spectrogram))


def mobilenet_v2(batch: int, size: int = 224, width: float = 1.0) -> Workload:
    from torchvision.models import MobileNetV2

    return Workload(MobileNetV2(width_mult=width), (torch.randn(batch, 3, size, size),))


def mobilenet_v2_channels_last(batch: int) -> Workload:
    workload = mobilenet_v2(batch)
    workload.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = workload.inputs[0].contiguous(memory_format=torch.channels_last)
    return Workload(workload.model, (images,))


# Each with its package and its batch size on a GPU. On the CPU it is a sixteenth of that.
WORKLOADS: dict[str, tuple[Callable[[int], Workload], str, int]] = {
    "conformer": (conformer, "torchaudio", 32),
    "tacotron2": (tacotron2, "torchaudio", 32),
    "mobilenet_v2": (mobilenet_v2, "torchvision", 128),
    "mobilenet_v2_nhwc": (mobilenet_v2_channels_last, "torchvision", 128),
}


def training_step(workload: Workload, model: nn.Module, dtype: torch.dtype) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, fused=True)
    device_type = workload.inputs[0].device.type

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device_type, dtype, enabled=dtype.itemsize == 2):
            loss = workload.output(model).float().square().mean()
        loss.backward()
        optimizer.step()

    return step


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__, "BATCH", WORKLOADS)
    options = parse_options(parser, argv)
    if "fp64" in (options.dtypes or []):
        parser.error("these models are timed in fp32, or under autocast")
    on_gpu = options.device.type == "cuda"
    timer, report = options.timer, Report("models", options)

    def draw(generator: Random) -> tuple[int]:
        return (generator.randint(1, 64 if on_gpu else 4),)

    for name in [name for name in WORKLOADS if name in (options.only or WORKLOADS)]:
        build, package, usual = WORKLOADS[name]
        if not can_import(package):
            continue
        for (batch,) in options.shapes({name: (usual if on_gpu else usual // 16,)}, draw).values():
            with options.device:
                workload = build(batch)
            models = seqfuse.convert(copy.deepcopy(workload.model)), workload.model
            for dtype in options.dtypes or ["bf16" if on_gpu else "fp32"]:
                steps = [training_step(workload, model, DTYPES[dtype]) for model in models]
                ours, peer = map(timer.wall_time, steps)
                report.add(Row(f"{dtype} step, eager", f"{name}, {batch}", ours, peer))
                if on_gpu:
                    ours, peer = map(timer.kernel_time, steps)
                    report.add(Row(f"{dtype} step, GPU time", f"{name}, {batch}", ours, peer))
    report.finish()


if __name__ == "__main__":
    main()
