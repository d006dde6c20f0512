"""examples/ocr on the files that people have: images, transcriptions and saved models."""

import unicodedata

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from line_files import HEIGHT, read_folder, read_image, read_text
from model_file import load_model, save_model
from recogniser import Design, Recogniser
from rendering import render_lines

COLUMNS = render_lines(1, seed=0)[0].columns
GREY = Image.fromarray(255 - COLUMNS.T.numpy())


def black_on_transparent():
    image = Image.new("RGBA", GREY.size, "black")
    image.putalpha(ImageOps.invert(GREY))
    return image


def palette_with_transparent_paper():
    image = GREY.point(lambda value: value > 127).convert("P")
    image.putpalette([0] * 6)
    image.info["transparency"] = 1
    return image


def sixteen_bits_with_transparent_paper():
    image = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257 | 256)
    image.info["transparency"] = 65_535
    return image


@pytest.mark.parametrize(
    ("suffix", "image"),
    [
        (".png", GREY),
        (".png", GREY.resize((3 * GREY.width, 3 * HEIGHT))),
        (".png", ImageOps.colorize(GREY, "navy", "wheat")),
        (".png", GREY.convert("1", dither=Image.Dither.NONE)),
        (".png", GREY.convert("P")),
        (".png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 200 + 5000)),
        (".png", sixteen_bits_with_transparent_paper()),
        (".png", black_on_transparent()),
        (".png", black_on_transparent().convert("LA")),
        (".png", palette_with_transparent_paper()),
        (".jpg", GREY.convert("CMYK")),
        (".tif", GREY.convert("RGB")),
        (".bmp", GREY),
        (".pgm", GREY),
    ],
    ids=lambda value: getattr(value, "mode", value),
)
def test_any_kind_of_image_gives_the_same_columns(tmp_path, suffix, image):
    image.save(tmp_path / f"line{suffix}")
    got = read_image(tmp_path / f"line{suffix}")
    assert got.shape == COLUMNS.shape
    assert (got.float() - COLUMNS).abs().mean() < COLUMNS.float().mean() / 2


def test_a_photographs_orientation_is_obeyed(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    GREY.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "line.png", exif=exif)
    assert torch.equal(read_image(tmp_path / "line.png"), COLUMNS)


def test_a_blank_image_has_no_ink(tmp_path):
    Image.new("L", (77, 31), 200).save(tmp_path / "line.png")
    assert not read_image(tmp_path / "line.png").any()


@pytest.mark.parametrize(
    "text",
    [
        "Für ſie",
        "\ufeffFür ſie\r\n",
        "\n Für \t\u00a0ſie \n\n",
        unicodedata.normalize("NFD", "Für ſie"),
    ],
)
def test_transcriptions_are_normalised(tmp_path, text):
    (tmp_path / "line.gt.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "line.gt.txt") == "Für ſie"


def write_line(folder, name, image=GREY, text=b"text"):
    folder.mkdir(exist_ok=True)
    if image:
        image.save(folder / f"{name}.png")
    if text is not None:
        (folder / f"{name}.gt.txt").write_bytes(text)


def test_bad_lines_are_named_and_skipped(tmp_path, capsys):
    for name in ("good.1", "good.2"):
        write_line(tmp_path, name)
    write_line(tmp_path, "exact", GREY.resize((9, HEIGHT)), b"aa")
    bad = {
        "short": ({"image": GREY.resize((8, HEIGHT)), "text": b"aa"}, "2 frames, but it needs 3"),
        "untranscribed": ({"text": None}, "No such file"),
        "imageless": ({"image": None}, "there is no image"),
        "empty": ({"text": b"\n"}, "has 0 lines of text"),
        "paragraph": ({"text": b"one\ntwo"}, "has 2 lines of text"),
        "latin": ({"text": "Für".encode("latin-1")}, "is not UTF-8"),
        "utf16": ({"text": "text".encode("utf-16-le")}, "control character"),
        "rule": ({"image": GREY.resize((4000, 1))}, "the limit is"),
        "truncated": ({}, "truncated"),
    }
    for name, (contents, _) in bad.items():
        write_line(tmp_path, name, **contents)
    (tmp_path / "truncated.png").write_bytes((tmp_path / "good.1.png").read_bytes()[:300])

    train, test = read_folder(tmp_path, stride=4)
    assert sorted(line.name for line in train + test) == ["exact.png", "good.1.png", "good.2.png"]
    messages = capsys.readouterr().err.splitlines()
    assert len(messages) == len(bad)
    for name, (_, reason) in bad.items():
        assert any(f"/{name}." in message and reason in message for message in messages), name


def test_one_folder_is_split_the_same_way_every_time(tmp_path):
    for number in range(30):
        write_line(tmp_path, str(number))
    first, second = (
        [[line.name for line in part] for part in read_folder(tmp_path, 4)] for _ in "12"
    )
    assert first == second and list(map(len, first)) == [27, 3]
    assert not set(first[0]) & set(first[1])


def test_train_and_test_folders(tmp_path):
    with pytest.raises(ValueError, match="0 training and 0 test lines"):
        read_folder(tmp_path, 4)
    write_line(tmp_path / "train", "a")
    write_line(tmp_path / "test", "b")
    assert [[line.name for line in part] for part in read_folder(tmp_path, 4)] == [
        ["a.png"],
        ["b.png"],
    ]


def test_pages_in_subfolders_with_ocropus_names(tmp_path, capsys):
    for page in ("0001", "0002", "test"):
        write_line(tmp_path / page, "010001", image=None)
        for kind in ("bin", "nrm"):
            write_line(tmp_path / page, f"010001.{kind}", text=None)
        (tmp_path / page / "._010001.bin.png").write_bytes(b"macOS leaves these")
    write_line(tmp_path / "0001" / "rejected", "010002")
    assert [[line.name for line in part] for part in read_folder(tmp_path, 4)] == [
        ["0001/010001.bin.png", "0002/010001.bin.png"],
        ["010001.bin.png"],
    ]
    messages = capsys.readouterr().err.splitlines()
    assert ["nrm.png: 010001.bin.png already shows" in text for text in messages] == [True] * 3


@pytest.fixture
def saved(tmp_path):
    model = Recogniser(Design("ab", hidden_size=4))
    save_model(tmp_path / "model.pt", model, {"history": []})
    return tmp_path / "model.pt", model


def test_a_failed_save_leaves_the_old_model(saved):
    path, model = saved
    with pytest.raises(TypeError, match="pickle"):
        save_model(path, Recogniser(Design("other")), {"unsaveable": (_ for _ in "")})
    loaded, training = load_model(path)
    assert loaded.design == model.design and training == {"history": []}
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_another_format_version_is_refused(saved):
    path, _ = saved
    torch.save(torch.load(path) | {"version": 2}, path)
    with pytest.raises(ValueError, match="format version 2, but this program reads 1"):
        load_model(path)


def test_other_files_are_refused_and_objects_never_unpickled(saved):
    path, model = saved
    whole = path.read_bytes()
    for foreign in (model, model.state_dict(), torch.load(path) | {"training": model.design}):
        torch.save(foreign, path)
        with pytest.raises(ValueError, match="not a model that train.py wrote"):
            load_model(path)
    for damaged in (b"", b"hello", whole[:20], whole[: len(whole) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            load_model(path)
