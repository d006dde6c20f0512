"""examples/ocr trains, resumes and reads."""

import random
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

import predict
import seqfuse
import train
import train_cell
import train_transducer
from batches import LineSet, shuffled_indices
from line_files import Line, alphabet_of
from model_file import load_model
from recogniser import CELLS, Design, Recogniser, StockRecogniser
from rendering import render_lines
from report_page import write_report
from support import relative_error, run_two_processes
from trainer import Reading, read_all

SMALL = ["--hidden-size", "48", "--batch-size", "8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    for number, line in enumerate(render_lines(800, seed=0, words=(1, 2))):
        Image.fromarray(255 - line.columns.T.numpy()).save(folder / f"{number}.png")
        (folder / f"{number}.gt.txt").write_text(line.text + "\n")
    return folder


def weights(output):
    return load_model(output / "model.pt")[0].state_dict()


def test_training_converges_and_the_model_reads(device, folder, tmp_path, capsys):
    on_device = ["--device", str(device)]
    train.main([str(folder), "--output", str(tmp_path), "--steps", "500", *SMALL, *on_device])
    history = load_model(tmp_path / "model.pt")[1]["history"]
    assert history[-1]["error_rate"] < 0.05 < history[0]["error_rate"]
    assert f"Character error rate {history[-1]['error_rate']:.2%}" in capsys.readouterr().out
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 20

    images = [folder / "0.png", folder / "missing.png", folder / "1.png"]
    texts = [(folder / f"{number}.gt.txt").read_text() for number in range(2)]
    assert predict.main([str(tmp_path / "model.pt"), *map(str, images), *on_device]) == 1
    printed = capsys.readouterr()
    assert printed.out == f"{images[0]}\t{texts[0]}{images[2]}\t{texts[1]}"
    assert "missing.png" in printed.err

    options = ["--beam-width", "4", "--characters", *on_device]
    assert predict.main([str(tmp_path), str(images[0]), *options]) == 0
    text, *rows = capsys.readouterr().out.splitlines()
    _, characters, places, _ = zip(*(row.split("\t") for row in rows), strict=True)
    assert text == "".join(characters) == texts[0].strip()
    assert list(places) == sorted(places)

    line = [str(tmp_path), str(images[0]), *on_device]
    predict.main([*line, "--lm", str(tmp_path / "characters.arpa"), "--characters"])
    assert capsys.readouterr().out.startswith(texts[0])
    name = texts[0].split()[0][1:]
    seqfuse.NGramModel.estimate([[name]], 2).write_arpa(tmp_path / "words.arpa")
    (tmp_path / "names.txt").write_bytes(f"\ufeff{name}\r\n\r\n".encode())
    for language in (
        ["--lm", str(tmp_path / "words.arpa"), "--lm-weight", "2"],
        ["--hot-words", str(tmp_path / "names.txt"), "--hot-weight", "30"],
    ):
        predict.main([*line, *language])
        assert name in capsys.readouterr().out.split()
    with pytest.raises(SystemExit, match=r"names.txt has no line .data."):
        predict.main([*line, "--lm", str(tmp_path / "names.txt")])

    page = Image.new("L", (1000, 200), 190)
    ImageDraw.Draw(page).text((600, 20), "hello world of text", 40, ImageFont.load_default(40))
    page.crop(page.point(lambda grey: grey < 190).getbbox()).save(tmp_path / "tight.png")
    page.paste(0, (100, 150, 103, 153))
    page.save(tmp_path / "wide.png")
    for name in ("tight.png", "wide.png"):
        predict.main([str(tmp_path), str(tmp_path / name), *options])
        text, first, *_ = capsys.readouterr().out.splitlines()
        assert text == "hello world of text"
    assert float(first.split("\t")[2]) == pytest.approx(0.61, abs=0.02)


def test_a_model_keeps_its_cell(folder, tmp_path):
    options = [str(folder), "--output", str(tmp_path), "--steps", "2", *SMALL, "--device", "cpu"]
    train.main([*options, "--cell", "gru"])
    assert type(load_model(tmp_path / "model.pt")[0].lstm) is seqfuse.GRU
    with pytest.raises(SystemExit, match="trained with cell 'gru', but this run has 'lstm'"):
        train.main(options)


def test_right_to_left_lines_train_and_read_in_logical_order(device, tmp_path, capsys):
    pytest.importorskip("bidi")
    generator, font = random.Random(0), ImageFont.load_default(32)
    hebrew = str.maketrans("xonw", "אבגד")  # the bundled font has no Hebrew: these stand for it
    for number in range(200):
        first, last = ("".join(generator.sample("xonw", 3)) for _ in range(2))
        inner = "".join(generator.sample(generator.choice(["147", "ktd"]), 2))
        image = Image.new("L", (220, 48), "white")
        ImageDraw.Draw(image).text((5, 5), f"{last[::-1]} {inner} {first[::-1]}", "black", font)
        image.save(tmp_path / f"{number}.png")
        text = f"{first} {inner} {last}\n".translate(hebrew)
        (tmp_path / f"{number}.gt.txt").write_text(text, encoding="utf-8")
    output, on_device = tmp_path / "model", ["--device", str(device)]
    train.main([str(tmp_path), "--output", str(output), "--steps", "200", *SMALL, *on_device])
    assert "right to left" in capsys.readouterr().out
    predict.main([str(output), str(tmp_path / "199.png"), *on_device])
    assert capsys.readouterr().out == text
    language = ["--lm", str(output / "characters.arpa"), "--hot-word", text.split()[0]]
    predict.main([str(output), str(tmp_path / "199.png"), *language, *on_device])
    assert capsys.readouterr().out == text
    page = (output / "report.html").read_text(encoding="utf-8")
    truths = re.findall('Truth<td dir="rtl">(.*)', page)
    assert truths and truths == re.findall('Reading<td dir="rtl">(.*)</table>', page)


@pytest.mark.parametrize("front", ["conv", "pixels"])
def test_a_line_reads_the_same_alone_and_in_any_batch(device, front):
    widths = [1, 4, 55, 56, 57, 61, 64, 200]
    lines = [Line("", torch.randint(256, (width, 48), dtype=torch.uint8)) for width in widths]
    model = Recogniser(Design("abc", front, 16)).to(device, torch.float64)

    def logits_of(lines):
        batch = LineSet(lines, "abc", device).batch(torch.arange(len(lines)))
        logits, frames = model(batch._replace(images=batch.images.double()))
        return [logits[:count, index] for index, count in enumerate(frames)]

    torch.testing.assert_close(logits_of(lines), [logits_of([line])[0] for line in lines])


@pytest.mark.parametrize("cell", CELLS)
def test_the_stock_model_has_the_same_loss_and_gradients(device, cell):
    lines = render_lines(4, seed=0, words=(1, 3))
    design = Design(alphabet_of(lines), hidden_size=16, layers=2, cell=cell)
    batch = LineSet(lines, design.alphabet, device).batch(torch.arange(4))
    batch = batch._replace(images=batch.images.double())
    results = []
    for kind in (Recogniser, StockRecogniser):
        torch.manual_seed(0)
        model = kind(design).to(device, torch.float64)
        loss = model.loss(*model(batch), batch)
        loss.backward()
        model.clip_gradients(list(model.parameters()), 0.1)
        results.append([loss, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results)


def test_characters_outside_the_alphabet_count_as_errors(device):
    model = Recogniser(Design("a", hidden_size=4)).to(device).requires_grad_(False)
    model.classes.bias[1] = 100  # reads "a", whatever it sees
    blank = torch.zeros(40, 48, dtype=torch.uint8)
    lines = LineSet([Line("", blank, text) for text in ("a", "ß", "ßaß")], "a", device)
    assert [(r.text, r.errors) for r in read_all(model, lines, 2)] == [("a", 0), ("a", 1), ("a", 2)]


@pytest.mark.parametrize(
    ("command", "option"),
    [
        (train, "--device=gpu"),
        (train, "--device=cuda:99"),
        (train, "--learning-rate=nan"),
        (predict, "--beam-width=100000"),
    ],
)
def test_a_bad_option_is_named(command, option, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([option])
    assert option.replace("=", ": got ") in capsys.readouterr().err


def test_every_epoch_sees_every_line_once():
    batches = shuffled_indices(3, batch_size=4, seed=0)
    epochs = torch.cat([next(batches) for _ in range(3)]).view(4, 3)
    assert epochs.sort().values.tolist() == [[0, 1, 2]] * 4


def test_the_report_escapes_text_and_survives_a_diverged_run(tmp_path):
    line = Line("<name>", torch.zeros(9, 48, dtype=torch.uint8), "a<b")
    history = [{"step": 1, "seconds": 0.1, "loss": float("nan"), "error_rate": 0.0}]
    write_report(tmp_path / "page.html", history, [Reading(line, "<i>", 3)], "ltr")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("&lt;name&gt;", "a&lt;b", "&lt;i&gt;"))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_stopped_run_resumes_to_the_same_weights(folder, tmp_path, capsys, stop):
    options = [str(folder), *SMALL, "--device", "cpu", "--steps", "60", "--check-every", "5"]
    stopped, whole = tmp_path / "stopped", tmp_path / "whole"
    command = ["env", "--default-signal=INT"]  # a background job inherits an ignored Ctrl-C
    command += [sys.executable, train.__file__, *options, "--output", stopped]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (stopped / "model.pt").exists():
            time.sleep(0.005)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert load_model(stopped / "model.pt")[1]["history"][-1]["step"] < 60

    train.main([*options, "--output", str(stopped)])
    assert "Resuming" in capsys.readouterr().out
    train.main([*options, "--output", str(whole)])
    torch.testing.assert_close(weights(stopped), weights(whole), rtol=0, atol=0)
    with pytest.raises(SystemExit, match="trained with layers 1, but this run has 2"):
        train.main([*options, "--output", str(whole), "--layers", "2"])


def test_a_diverged_run_leaves_the_saved_model(folder, tmp_path):
    options = [str(folder), *SMALL, "--device", "cpu", "--output", str(tmp_path)]
    train.main([*options, "--steps", "2"])
    saved = (tmp_path / "model.pt").read_bytes()
    with pytest.raises(SystemExit, match="diverged by step 20.*lower --learning-rate"):
        train.main([*options, "--steps", "20", "--learning-rate", "1e9"])
    assert (tmp_path / "model.pt").read_bytes() == saved


def test_two_processes_match_one(folder, tmp_path):
    options = [str(folder), *SMALL, "--device", "cpu", "--steps", "10"]
    printed = run_two_processes(train.__file__, *options, "--output", tmp_path / "two")
    assert printed.count("Character error rate") == 1
    train.main([*options, "--output", str(tmp_path / "one")])
    one, two = weights(tmp_path / "one"), weights(tmp_path / "two")
    assert all(relative_error(two[name], one[name]) < 1e-3 for name in one)


def test_the_demo_prints_the_error_rate_and_both_speeds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "render_folder", lambda _: [render_lines(8, 0, words=(1, 1))] * 2)
    train.main(["--demo", "--steps", "2", *SMALL])
    printed = capsys.readouterr().out
    assert "Character error rate" in printed and "stock PyTorch" in printed
    assert (tmp_path / "ocr-demo" / "report.html").exists()


@pytest.mark.parametrize(("script", "steps"), [(train_transducer, "600"), (train_cell, "150")])
def test_other_models_learn_to_read(device, script, steps, folder, tmp_path, capsys):
    for part, numbers in ("train", range(750)), ("test", range(750, 800)):
        (tmp_path / part).mkdir()
        for name in (f"{number}.{ending}" for number in numbers for ending in ("png", "gt.txt")):
            (tmp_path / part / name).symlink_to(folder / name)
    script.main([str(tmp_path), "--steps", steps, "--device", str(device)])
    assert float(re.findall(r"([\d.]+)%", capsys.readouterr().out)[-1]) < 40
