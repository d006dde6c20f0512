"""`make bench` times a user's own shape of each family, and refuses one that it cannot read."""

import importlib
import json
import math
import sys

import pytest
import torch

import publish
import seqfuse
from harness import largest_error
from recurrent_case import CELLS, Case
from recurrent_shapes import LayerShape

# A shape with any further options, the detail that holds the error, and the groups that have none.
SHAPES = {
    "lstm_cpu": ("3,2,4,5,2,2 --modes equal ragged inference", "error", ("ragged", "inference")),
    "lstm_cpu --cell=gru": ("3,2,4,5,2,2 --modes equal", "error", ()),
    "ctc": ("9,2,5,3", "error", ()),
    "linear_ctc": ("9,2,4,5,3", "error", ()),
    "transducer": ("2,5,3,4,6", "error", ()),
    "depthwise_conv": ("2,3,6,7,3,1,1,2", "error", ()),
    "max_pool": ("2,3,0,9,2,2,0", "error", ()),
    "ocr": ("4,8,1,2 --batches 1", "loss_difference", ("padded",)),  # that peer reads the padding
}


@pytest.fixture(autouse=True)
def cudnn_settings_restored():
    with torch.backends.cudnn.flags(enabled=True):
        yield


@pytest.mark.parametrize("command", SHAPES)
def test_a_shape_of_ones_own(command, tmp_path):
    if command == "transducer":
        pytest.importorskip("torchaudio.functional", exc_type=(ImportError, OSError))
    arguments, error, unchecked = SHAPES[command]
    script, *selection = command.split()
    shape, *rest = arguments.split() + selection
    options = ["--device=cpu", "--repeats=1", f"--json={tmp_path / 'results'}", *rest]
    importlib.import_module(script).main(["--shape", shape, *options])
    rows = json.loads((tmp_path / "results").read_text())["rows"]
    assert {row["case"] for row in rows} == {shape}
    assert all(row["ours"] > 0 and row["peer"] > 0 for row in rows)
    errors = [row["details"][error] for row in rows if not row["group"].endswith(unchecked)]
    assert errors
    assert all(error < 1e-5 for error in errors)


@pytest.mark.parametrize(
    ("script", "options", "group"),
    [
        ("decoding", "--shape=12,3,5 --width=4", "with hot words / without"),
        ("ngram_model", "--shape=200,20,3 --frames=160", "last chunks / first"),
    ],
)
def test_the_decoders_benchmarks_run(device, script, options, group, tmp_path, monkeypatch):
    monkeypatch.setattr("ngram_model.in_new_process", lambda call, *arguments: call(*arguments))
    common = [f"--device={device}", "--repeats=1", f"--threads={torch.get_num_threads()}"]
    importlib.import_module(script).main([*options.split(), *common, f"--json={tmp_path / 'r'}"])
    rows = json.loads((tmp_path / "r").read_text())["rows"]
    assert rows[-1]["group"] == group
    assert all(row["ours"] > 0 and row["peer"] > 0 for row in rows)


def test_enabled_layers_are_timed_beside_ours(tmp_path):
    options = ["--device=cpu", "--repeats=1", f"--json={tmp_path / 'results'}"]
    importlib.import_module("enable").main(["--shape=3,2,4,5,1,1", *options])
    rows = json.loads((tmp_path / "results").read_text())["rows"]
    assert [row["group"] for row in rows] == ["fp32 lstm, over ours", "fp32 gru, over ours"]
    assert "gru" in seqfuse.report()


def test_a_cell_is_timed_beside_its_loop(tmp_path):
    options = ["--device=cpu", "--repeats=1", f"--json={tmp_path / 'results'}"]
    importlib.import_module("scan").main(["--shape=3,2,4", *options])
    rows = json.loads((tmp_path / "results").read_text())["rows"]
    assert [row["group"] for row in rows] == ["fp32 layer_norm", "fp32 ligru", "fp32 lstm"]


def test_the_largest_error_hides_no_nan():
    one = torch.ones(1)
    assert largest_error([one, 3 * one], [one, one]) == 2
    assert math.isnan(largest_error([one, math.nan * one], [one, one]))


@pytest.mark.parametrize("cell", CELLS)
def test_a_loop_over_the_stock_cell_is_asked_for_the_same_gradients(cell):
    steps = Case.of(cell, LayerShape(2, 3, 4, 5, 1, 1), torch.float).stateful_steps(1)
    assert len({sum(gradient.numel() for gradient in step()) for step in steps}) == 1


@pytest.mark.parametrize(
    ("script", "option", "message"),
    [
        ("ctc", "--shape=9,2,5", "needs T,N,C,labels"),
        ("ctc", "--shape=9,-2,5,3", "needs T,N,C,labels"),
        ("ctc", "--only=smal", "small"),
        ("ocr", "--shape=2,8,1,2", "stride needs to be one of [1, 4]"),
    ],
)
def test_a_bad_option_is_named(script, option, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        importlib.import_module(script).main([option])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_package_built_for_another_torch_is_skipped(tmp_path, monkeypatch, capsys):
    (tmp_path / "torchaudio.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchaudio", raising=False)
    importlib.import_module("models").main(["--only=conformer", "--device=cpu"])
    assert "a torchaudio that suits this torch: undefined symbol" in capsys.readouterr().out


def test_the_performance_page_shows_the_stored_results():
    page = publish.PAGE.read_text(encoding="utf-8")
    assert page == publish.refreshed(page), "run `make figures`"
    for family in publish.TABLES:
        assert publish.markdown_of(family) in page


def test_new_results_reach_the_page(tmp_path, monkeypatch):
    def row(group, peer):
        return {"group": group, "case": "conv", "ours": 2, "peer": peer, "details": details}

    details = {"graphed_us": 1200.0}
    rows = [row("step beside packed", 3000), row("step beside padded", 1)]
    (tmp_path / "ocr.json").write_text(json.dumps({"hardware": "X", "torch": "9", "rows": rows}))
    monkeypatch.setattr(publish, "RESULTS", tmp_path)
    page = publish.refreshed("before\n<!-- results/ocr.json -->\nstale\n<!-- end -->\nafter")
    assert page.startswith("before\n<!-- results/ocr.json -->\n\nOn an X, with torch 9:")
    assert page.endswith("| conv | 2.0 / 3,000 | 1,200 | 1500.0x | 0.50x |\n\n<!-- end -->\nafter")
