"""Rewrites the tables of docs/performance.md, and the chart, from benchmarks/results.

A table stands between the lines `<!-- results/FAMILY.json -->` and `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import chart
import ctc
import depthwise_conv
import linear_ctc
import max_pool
import scan
import transducer
from harness import Row, Shape, geometric_mean
from recurrent_shapes import AUDIO_SHAPES, CUDNN_SHAPES, FIELDS, SHAPES

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "performance.md"

Table = list[list[str]]  # its first line is the header


def speedup(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def times(row: Row) -> str:
    return " / ".join(
        f"{time:,.0f}" if time >= 10 else f"{time:.1f}" for time in (row.ours, row.peer)
    )


def pair(row: Row, detail: str, form: str) -> str:
    both = (format(row.details[side + detail], form) for side in ("", "peer_"))
    return " / ".join(both).replace("e-0", "e-")


def by_case(rows: Iterable[Row], group: str) -> dict[str, Row]:
    return {row.case: row for row in rows if row.group == group}


def shapes_table(
    fields: str, shapes: Mapping[str, Shape], groups: Mapping[str, str], rows: Sequence[Row]
) -> Table:
    """A speed-up for each of `groups`, by heading. The times, errors and memory are the first's."""

    def lines(suffix: str) -> Table:
        columns = [by_case(rows, group + suffix) for group in groups.values()]
        return [
            [
                case,
                ", ".join(map(str, shapes[case])),
                *(speedup(column[case].speedup) for column in columns),
                times(row),
                *([pair(row, "error", ".1e")] if has_errors else []),
                pair(row, "MiB", ",.0f"),
            ]
            for case, row in columns[0].items()
        ]

    first, first_group = next(iter(groups.items()))
    has_errors = all("peer_error" in row.details for row in by_case(rows, first_group).values())
    details = [f"{first}: {name}" for name in ["µs", *["error"] * has_errors, "peak MiB"]]
    means = (
        geometric_mean(row.speedup for row in by_case(rows, group).values())
        for group in groups.values()
    )
    return [
        ["Shape", fields.replace(",", ", "), *groups, *details],
        *lines(""),
        [
            "**Geometric mean**",
            "",
            *(f"**{speedup(mean)}**" for mean in means),
            *[""] * len(details),
        ],
        *lines(" (other)"),
    ]


def reductions_table(rows: Sequence[Row]) -> Table:
    works = {
        "L2 training": "L2 loss and its gradient",
        "L2 forward": "L2 loss",
        "axis l2_loss": "L2 loss along an axis",
        "clip": "Clipping",
        "clip, eager": "Clipping, eager",
        "L2 of a list, cat": "L2 loss of a list and its gradients, eager",
    }
    table = [["Work", "Input", "µs", "Speed-up", "Over `torch.compile`"]]
    for group, work in works.items():
        compiled = by_case(rows, f"{group}, compiled")
        for case, row in by_case(rows, group).items():
            beside = speedup(compiled[case].speedup) if case in compiled else ""
            table.append(
                [work, case.replace(") ", "), axis "), times(row), speedup(row.speedup), beside]
            )
    return table if any(line[-1] for line in table[1:]) else [line[:-1] for line in table]


def recogniser_table(rows: Sequence[Row]) -> Table:
    table = [["Model", "µs a step", "In CUDA graphs, µs", "Over packed", "Over padded"]]
    padded = by_case(rows, "step beside padded")
    for case, row in by_case(rows, "step beside packed").items():
        graphed = f"{row.details['graphed_us']:,.0f}"
        table.append(
            [case, times(row), graphed, speedup(row.speedup), speedup(padded[case].speedup)]
        )
    return table


def losses_table(fields: str, shapes: Mapping[str, Shape], rows: Sequence[Row]) -> Table:
    header = ["Loss", "Shape", fields.replace(",", ", "), "Speed-up", "µs", "Peak MiB"]
    extras = {"unfused_us": "Unfused, µs", "trained_us": "Trained, µs"}
    extras = {key: title for key, title in extras.items() if key in rows[0].details}
    table = [[*header, "One class more", *extras.values()]]
    for group in dict.fromkeys(row.group for row in rows):
        cases = by_case(rows, group)
        table += [
            [
                "`{1}`, {0}".format(*group.split()) if place == 0 else "",
                case,
                ", ".join(map(str, shapes[case])),
                speedup(row.speedup),
                times(row),
                pair(row, "MiB", ",.0f"),
                f"{row.details['one_class_more']:.2f}",
                *(f"{row.details[key]:,.0f}" if key in row.details else "" for key in extras),
            ]
            for place, (case, row) in enumerate(cases.items())
        ]
        mean = speedup(geometric_mean(row.speedup for row in cases.values()))
        table.append(["", "**Geometric mean**", "", f"**{mean}**", *[""] * (3 + len(extras))])
    return table


def mean_of(rows: Iterable[Row], detail: str) -> str:
    """The speed-up by another pair of times, which each row has among its details."""
    pairs = ((row.details[detail], row.details[f"peer_{detail}"]) for row in rows)
    return speedup(geometric_mean(float(peer or 0) / float(ours or 0) for ours, peer in pairs))


def scan_table(rows: Sequence[Row]) -> Table:
    shapes = [", ".join(map(str, shape)) for shape in scan.SHAPES.values()]
    table = [["Cell", f"T, N, H: {shapes[0]}", *shapes[1:], "Mean", "Mean, eager"]]
    for group in dict.fromkeys(row.group for row in rows):
        cases = by_case(rows, group)
        ratios = [cases[case].speedup for case in scan.SHAPES]
        table.append(
            [
                f"`{group.split()[1]}`",
                *map(speedup, ratios),
                f"**{speedup(geometric_mean(ratios))}**",
                mean_of(cases.values(), "eager_us"),
            ]
        )
    return table


def enable_table(rows: Sequence[Row]) -> Table:
    works = {
        "fp16 lstm, over ours": "`nn.LSTM`, beside `seqfuse.LSTM`",
        "autocast lstm, over ours": "The same in float32, under autocast",
        "fp16 gru, over ours": "`nn.GRU`, beside `seqfuse.GRU`",
        "fp16 others, over ours": "CTC, convolution and pooling, beside seqfuse's modules",
        "fp16 lstm cell loop": "A loop over `nn.LSTMCell`, beside stock",
        "fp16 gru cell loop": "A loop over `nn.GRUCell`, beside stock",
    }
    table = [["Enabled", "Eager", "GPU time"]]
    for group, work in works.items():
        cases = by_case(rows, group).values()
        eager = speedup(geometric_mean(row.speedup for row in cases))
        table.append([work, eager, mean_of(cases, "gpu_us")])
    return table


def in_both_layouts(*dtypes: str) -> dict[str, str]:
    groups = [f"{dtype} {layout}" for dtype in dtypes for layout in ("NCHW", "NHWC")]
    return {group: group for group in groups}


recurrent_table = partial(
    shapes_table,
    FIELDS,
    SHAPES | AUDIO_SHAPES | CUDNN_SHAPES,
    {dtype: f"{dtype} training" for dtype in ("fp16", "bf16", "fp32")},
)
TABLES: dict[str, Callable[[Sequence[Row]], Table]] = {
    **dict.fromkeys(["lstm", "gru", "rnn"], recurrent_table),
    "scan": scan_table,
    "ctc": partial(
        shapes_table,
        "T,N,C,labels",
        ctc.SHAPES,
        {"fp32": "fp32 loss", "fp16": "fp16 loss", "fp32, eager": "fp32 loss, eager"},
    ),
    "linear_ctc": partial(losses_table, linear_ctc.FIELDS, linear_ctc.SHAPES),
    "transducer": partial(losses_table, transducer.FIELDS, transducer.SHAPES),
    "reduce": reductions_table,
    "depthwise_conv": partial(
        shapes_table,
        depthwise_conv.FIELDS,
        depthwise_conv.SHAPES,
        in_both_layouts("fp16", "bf16", "fp32"),
    ),
    "max_pool": partial(
        shapes_table, max_pool.FIELDS, max_pool.SHAPES, in_both_layouts("bf16", "fp32")
    ),
    "ocr": recogniser_table,
    "enable": enable_table,
}


def markdown_of(family: str) -> str:
    results = json.loads((RESULTS / f"{family}.json").read_text(encoding="utf-8"))
    header, *body = TABLES[family]([Row(**row) for row in results["rows"]])
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *body)]
    return "On an {hardware}, with torch {torch}:\n\n".format(**results) + "".join(lines)


def refreshed(page: str) -> str:
    return re.sub(
        r"(<!-- results/(\w+)\.json -->\n).*?(?=<!-- end -->)",
        lambda match: f"{match[1]}\n{markdown_of(match[2])}\n",
        page,
        flags=re.DOTALL,
    )


def main() -> None:
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    charted = [family for family in TABLES if family != "enable"]  # whose peer is not stock
    firsts = [chart.read_groups(RESULTS / f"{family}.json")[0] for family in charted]
    chart.draw(firsts, PAGE.with_name("speedups.svg"))


if __name__ == "__main__":
    main()
