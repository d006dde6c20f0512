"""Reads text lines from disk: `NAME.png` beside `NAME.gt.txt`."""

import itertools
import random
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

HEIGHT = 48
MAX_WIDTH = 16_384  # after scaling; every line of a batch is padded to the widest
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pbm", ".pgm", ".ppm"}
TEXT_SUFFIX = ".gt.txt"
READ_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Line:
    name: str
    columns: Tensor  # (width, HEIGHT) uint8: paper is 0 and ink 255
    text: str = ""


def columns_of(image: Image.Image) -> Tensor:
    """Dark ink on light or transparent paper, in any mode and size, as `Line.columns`."""
    width = max(1, round(image.width * HEIGHT / image.height))
    if width > MAX_WIDTH:
        raise ValueError(f"it is {width} pixels wide at height {HEIGHT}; the limit is {MAX_WIDTH}")
    if image.has_transparency_data and not image.mode.startswith("I"):  # RGBA would clip 16 bits
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    grey = np.asarray(image.convert("F").resize((width, HEIGHT), Image.Resampling.BILINEAR))
    ink = (grey.max() - grey) * (255 / (np.ptp(grey) or 1))
    return torch.from_numpy(ink.T.round().astype(np.uint8, order="C"))


def read_image(path: Path) -> Tensor:
    with Image.open(path) as image:
        return columns_of(ImageOps.exif_transpose(image))


def read_text(path: Path) -> str:
    """The transcription, with accents composed and each run of white space made one space."""
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 (byte {error.start}); save it so") from None
    if len(text.splitlines()) != 1:
        raise ValueError(f"{path.name} has {len(text.splitlines())} lines of text, but needs one")
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    if controls := [c for c in text if unicodedata.category(c) == "Cc"]:
        raise ValueError(f"{path.name} holds the control character {controls[0]!r}")
    return text


def skip(name: object, reason: object) -> None:
    print(f"Skipping {name}: {reason}", file=sys.stderr)


def files_of(folder: Path) -> list[Path]:
    """Those that are not hidden. A folder without transcriptions stands for its subfolders."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if any(path.name.endswith(TEXT_SUFFIX) for path in paths):
        return paths
    inner = [path for path in paths if path.is_dir() and not path.is_symlink()]
    return paths + [file for path in inner if path.name != "test" for file in files_of(path)]


def pair_up(paths: list[Path]) -> dict[Path, Path]:
    """Each transcription's image. A second one could put a test line among the training lines."""
    images: dict[Path, Path] = {}
    for path in paths:
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            continue
        text = path.with_suffix(TEXT_SUFFIX)
        if path.stem.endswith((".bin", ".nrm")) and not text.exists():  # as OCRopus names them
            text = path.with_suffix("").with_suffix(TEXT_SUFFIX)
        if images.setdefault(text, path) != path:
            skip(path, f"{images[text].name} already shows that line")
    for path in paths:
        if path.name.endswith(TEXT_SUFFIX) and path not in images:
            skip(path, "there is no image beside it")
    return images


def read_lines(folder: Path, stride: int) -> list[Line]:
    """The usable lines of `folder`, for a model that makes a frame of every `stride` columns."""
    lines = []
    for text, path in pair_up(files_of(folder)).items():
        try:
            line = Line(str(path.relative_to(folder)), read_image(path), read_text(text))
            check_fit(line, stride)
            lines.append(line)
        except READ_ERRORS as error:
            skip(path, error)
    return lines


def check_fit(line: Line, stride: int) -> None:
    """CTC needs a frame for each character, and one more between two equal ones."""
    needed = len(line.text) + sum(a == b for a, b in itertools.pairwise(line.text))
    frames = -(-len(line.columns) // stride)
    if frames < needed:
        raise ValueError(f"it is too short for its text: {frames} frames, but it needs {needed}")


def read_folder(folder: Path, stride: int) -> tuple[list[Line], list[Line]]:
    """Training and test lines: `train/` and `test/`, or else a fixed tenth held out for testing."""
    train = read_lines(folder / "train" if (folder / "train").is_dir() else folder, stride)
    if (folder / "test").is_dir():
        test = read_lines(folder / "test", stride)
    else:
        random.Random(0).shuffle(train)
        held_out = max(1, len(train) // 10)
        train, test = train[held_out:], train[:held_out]
    if not train or not test:
        raise ValueError(
            f"{folder} gives {len(train)} training and {len(test)} test lines, but needs some of"
            f" each: NAME.png beside NAME{TEXT_SUFFIX}, in it or in its train/ and test/"
        )
    return train, test


def alphabet_of(lines: Iterable[Line]) -> str:
    return "".join(sorted({character for line in lines for character in line.text}))
