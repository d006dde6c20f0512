"""Runs each family beside its peer on this machine, then prints a summary and draws a chart.

Options after the first that starts with "-" go to the families' scripts, such as --device or, for
one family, --shape and --help.
"""

import argparse
import itertools
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import chart

FOLDER = Path(__file__).resolve().parent
RECURRENT = ["lstm", "gru", "rnn"]
FAMILIES = [
    *RECURRENT,
    "lstm_large",
    "scan",
    "ctc",
    "linear_ctc",
    "transducer",
    "decoding",
    "reduce",
    "depthwise_conv",
    "max_pool",
    "enable",
    "ocr",
    "models",
]


def script_of(family: str, device: str) -> list[str]:
    """With the options that select the family."""
    if family == "lstm_large":
        return [str(FOLDER / "lstm.py"), "--large"]
    if family not in RECURRENT:
        return [str(FOLDER / f"{family}.py")]
    return [str(FOLDER / ("lstm_cpu.py" if device == "cpu" else "lstm.py")), "--cell", family]


def main(argv: Sequence[str]) -> int:
    families = list(itertools.takewhile(lambda word: not word.startswith("-"), argv))
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s [FAMILY ...] [options]", add_help=not families
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=FOLDER.parent / "build" / "bench")
    options, passed_on = parser.parse_known_args(argv[len(families) :])
    if unknown := set(families) - set(FAMILIES):
        parser.error(f"no family is called {', '.join(unknown)}: choose from {', '.join(FAMILIES)}")

    files, failed = [], []
    for family in families or [f for f in FAMILIES if f != "lstm_large" or options.device != "cpu"]:
        file = options.output / f"{family}.json"
        file.unlink(missing_ok=True)
        command = [sys.executable, *script_of(family, options.device), "--device", options.device]
        if subprocess.run([*command, "--json", str(file), *passed_on], check=False).returncode:
            failed.append(family)
        elif file.exists():
            files.append(file)
        print()

    if groups := [group for file in files for group in chart.read_groups(file)]:
        print("Speed-ups, in geometric mean")
        for group in groups:
            print(f"{group.family:16}{group.name:40}{group.speedup:7.2f}x")
        chart.draw(groups, options.output / "speedups.svg")
        print(f"\nThe results and a chart are in {options.output}")
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
