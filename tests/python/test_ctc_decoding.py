"""Greedy decoding, alignment, beam search and edit distance."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seqfuse
from ctc_reference import all_paths, collapse, random_problem, spans, tiny_problems, total_score
from seqfuse import _plans
from support import DTYPES, public_vectors, vector_tensor


def unpadded(row):
    values = row.tolist()
    count = sum(value >= 0 for value in values)
    assert set(values[count:]) <= {-1}
    return values[:count]


def check_spans(result, sample, path, frame_scores, blank=0):
    starts, ends, confidences = spans(path, frame_scores, blank)
    assert (unpadded(result.starts[sample]), unpadded(result.ends[sample])) == (starts, ends)
    padding = [0] * (result.starts.shape[1] - len(starts))
    assert result.confidences[sample].tolist() == pytest.approx(confidences + padding, rel=1e-5)
    assert result.score[sample].item() == pytest.approx(sum(frame_scores), rel=1e-5, abs=1e-6)


def check_greedy(logits, frames, blank=0):
    result = seqfuse.ctc_greedy_decode(logits, frames, blank)
    for sample, count in enumerate(frames.tolist()):
        best, path = logits[:count, sample].cpu().double().log_softmax(1).max(1)
        tokens = list(collapse(path.tolist(), blank))
        assert (unpadded(result.tokens[sample]), result.lengths[sample]) == (tokens, len(tokens))
        check_spans(result, sample, path.tolist(), best.tolist(), blank)


def best_score(scores, target):
    """Viterbi over the 2L + 1 states of (T, C) scores, with blank 0."""
    states = np.zeros(2 * len(target) + 1, dtype=int)
    states[1::2] = target
    barred = np.where(states == np.roll(states, 2), -math.inf, 0)
    best = np.full(len(states) + 2, -math.inf)
    best[2] = 0
    for row in scores.numpy():
        best[2:] = np.maximum.reduce([best[2:], best[1:-1], best[:-2] + barred]) + row[states]
    return best[-2:].max()


def check_alignment(logits, targets, frames, counts):
    result = seqfuse.ctc_align(logits, targets, frames, counts)
    for sample, count in enumerate(frames.tolist()):
        scores = logits[:count, sample].cpu().double().log_softmax(1)
        target, path = unpadded(targets[sample].clamp_min(-1)), unpadded(result.path[sample])
        if (want := best_score(scores, target)) == -math.inf:
            assert (path, unpadded(result.starts[sample]), result.score[sample]) == ([], [], want)
            continue
        frame_scores = scores[range(count), path].tolist()
        assert list(collapse(path, 0)) == target
        assert sum(frame_scores) == pytest.approx(want, rel=1e-12)
        padded = frame_scores + [0] * (len(logits) - count)
        assert result.frame_scores[sample].tolist() == pytest.approx(padded, abs=1e-5)
        check_spans(result, sample, path, frame_scores)


def plain_beam_search(probabilities, width):
    """Extends every prefix by every class. Returns (prefix, probability), best first."""
    beam = {(): (1.0, 0.0)}
    for row in probabilities.tolist():
        after = defaultdict(lambda: [0.0, 0.0])
        for prefix, (blank, label) in beam.items():
            after[prefix][0] += (blank + label) * row[0]
            after[prefix][1] += label * row[prefix[-1]] if prefix else 0
            for token in range(1, len(row)):
                repeats = prefix[-1:] == (token,)
                after[(*prefix, token)][1] += (blank if repeats else blank + label) * row[token]
        beam = dict(sorted(after.items(), key=lambda item: -sum(item[1]))[:width])
    return [(prefix, sum(parts)) for prefix, parts in beam.items() if sum(parts) > 0]


def transcriptions(result, sample):
    """(prefix, score) of each result that exists."""
    rows = [tuple(unpadded(row)) for row in result.tokens[sample].cpu()]
    assert result.lengths[sample].tolist() == [len(row) for row in rows]
    pairs = zip(rows, result.scores[sample].tolist(), strict=True)
    return [(row, score) for row, score in pairs if score > -math.inf]


def plain_edit_distance(a, b):
    steps = np.arange(len(b) + 1)
    row = steps
    for i, token in enumerate(a):
        above = np.r_[i + 1, np.minimum(row[1:] + 1, row[:-1] + (b != token))]
        row = np.minimum.accumulate(above - steps) + steps
    return row[-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1100, 2, 3), (40, 5, 29), (9, 3, 2051), (5, 2, 1)])
def test_greedy_takes_the_first_best_class(device, dtype, shape):
    logits, _, frames, _ = random_problem(device, *shape, 0, dtype)
    check_greedy(logits.round(), frames, blank=shape[2] // 2)


def test_greedy_without_lengths_or_frames(device):
    logits = torch.randn(4, 6, 5, device=device, requires_grad=True).transpose(0, 1)
    result = seqfuse.ctc_greedy_decode(logits, normalize=False)
    torch.testing.assert_close(result.score, logits.amax(2).sum(0))
    assert not result.score.requires_grad
    assert seqfuse.ctc_greedy_decode(logits[:0]).lengths.tolist() == [0] * 4
    assert seqfuse.ctc_greedy_decode(logits[:, :0]).tokens.shape == (0, 6)


@pytest.mark.parametrize(("bad", "is_lost"), [(math.nan, torch.isnan), (-math.inf, torch.isneginf)])
def test_a_bad_frame_shows_in_its_sample_s_score_only(device, bad, is_lost):
    logits = torch.randn(6, 2, 4, device=device)
    logits[4] = bad
    assert is_lost(seqfuse.ctc_greedy_decode(logits, [4, 6]).score).tolist() == [False, True]
    assert is_lost(seqfuse.ctc_beam_search(logits, [4, 6]).scores[:, 0]).tolist() == [False, True]
    aligned = seqfuse.ctc_align(logits, torch.tensor([[1], [1]]), [4, 6], [1, 1])
    assert aligned.score.isfinite().tolist() == [True, False]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(40, 6, 5, 25), (64, 3, 300, 31), (700, 2, 12, 300)])
def test_alignment_finds_the_best_path(device, dtype, shape):
    check_alignment(*random_problem(device, *shape, dtype))


@given(problem=tiny_problems())
def test_alignment_is_the_best_of_all_paths(device, problem):
    scores, blank, target = problem
    paths = all_paths(scores, blank)[target]
    targets = torch.tensor([target], dtype=torch.long)
    arguments = scores[:, None].to(device), targets, [len(scores)], [len(target)], blank
    result = seqfuse.ctc_align(*arguments, normalize=False)
    best = max((score for score, _ in paths), default=-math.inf)
    assert result.score.item() == best
    assert (best, tuple(unpadded(result.path[0]))) in (paths or [(best, ())])


def test_alignment_breaks_ties_towards_early_tokens(device):
    result = seqfuse.ctc_align(
        torch.zeros(7, 1, 3, device=device), torch.tensor([[1, 2, 2]]), [7], [3]
    )
    assert result.path.tolist() == [[1, 2, 0, 2, 0, 0, 0]]


@given(problem=tiny_problems())
def test_an_unpruned_beam_finds_every_transcription(device, problem):
    scores, blank, _ = problem
    want = {
        key: total_score(paths) for key, paths in all_paths(scores.log_softmax(1), blank).items()
    }
    result = seqfuse.ctc_beam_search(
        scores[:, None].to(device), None, blank, beam_width=160, nbest=160
    )
    found = transcriptions(result, 0)
    assert len(found) == len(want) and dict(found) == pytest.approx(want, abs=1e-9)
    assert (result.scores[0, :-1] >= result.scores[0, 1:] - 1e-12).all()


@pytest.mark.parametrize(
    ("width", "classes"), [(1, 5), (2, 3), (3, 40), (8, 12), (32, 70), (128, 9)]
)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.double, 1), (torch.float, 4)])
def test_beam_search_prunes_like_the_plain_method(device, width, classes, dtype, scale):
    logits, _, frames, _ = random_problem(device, 24, 3, classes, 0, dtype, scale=scale)
    result = seqfuse.ctc_beam_search(logits, frames, beam_width=width, nbest=min(width, 8))
    for sample, count in enumerate(frames.tolist()):
        want = plain_beam_search(logits[:count, sample].double().softmax(1), width)[:8]
        found = transcriptions(result, sample)
        assert [prefix for prefix, _ in found] == [prefix for prefix, _ in want]
        assert [score for _, score in found] == pytest.approx(
            [math.log(p) for _, p in want], rel=1e-5
        )


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_beam_search_widens_half_scores(device, dtype):
    logits = torch.randn(30, 2, 1500, device=device).to(dtype)
    got, want = seqfuse.ctc_beam_search(logits), seqfuse.ctc_beam_search(logits.float())
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("sizes", [(0, 5), (5, 0), (9, 40), (70, 66), (260, 31), (2100, 90)])
@pytest.mark.parametrize("alphabet", [2, 500])
def test_edit_distance(device, sizes, alphabet):
    a, b = (torch.randint(alphabet, (6, size)) * (2**32) for size in sizes)
    lengths = [torch.randint(size + 1, (6,)).index_fill(0, torch.tensor(0), size) for size in sizes]
    want = [
        plain_edit_distance(x[:m].numpy(), y[:n].numpy())
        for x, y, m, n in zip(a, b, *lengths, strict=True)
    ]
    assert (
        seqfuse.edit_distance(a.to(device), b, lengths[0].to(device), lengths[1]).tolist() == want
    )


@given(a=st.lists(st.integers(-1, 2), max_size=80), b=st.lists(st.integers(-1, 2), max_size=80))
def test_edit_distance_of_any_lists(device, a, b):
    x, y = (torch.tensor([row], dtype=torch.int16, device=device) for row in (a, b))
    want = plain_edit_distance(a, np.array(b))
    assert seqfuse.edit_distance(x, y, [len(a)], [len(b)]).item() == want
    assert seqfuse.edit_distance(y, x, [len(b)], [len(a)]).item() == want


@pytest.mark.parametrize("vector", public_vectors("ctc_greedy", "ctc_beam", "ctc_align"))
def test_public_vectors(device, vector):
    inputs = {**vector["inputs"], "normalize": False}
    inputs["log_probs"] = vector_tensor(inputs["log_probs"], device=device)
    if vector["op"] == "ctc_greedy":
        result = seqfuse.ctc_greedy_decode(**inputs)
        got = {"tokens": [unpadded(row) for row in result.tokens], "score": result.score}
    elif vector["op"] == "ctc_beam":
        result = seqfuse.ctc_beam_search(**inputs, nbest=2)
        got = {"tokens": [[unpadded(row) for row in result.tokens[0]]], "score": result.scores}
    else:
        result = seqfuse.ctc_align(**{**inputs, "targets": torch.tensor(inputs["targets"])})
        got = {"path": result.path.tolist(), "frame_scores": result.frame_scores}
    for name, want in vector["expected"].items():
        if isinstance(got[name], list):
            assert got[name] == want
        else:
            torch.testing.assert_close(
                got[name].cpu(), vector_tensor(want), rtol=0, atol=vector["atol"]
            )


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float, torch.double])
def test_both_devices_break_ties_alike(dtype):
    logits, *integers = random_problem("cpu", 300, 6, 7, 90, dtype)
    for run in [
        lambda scores: seqfuse.ctc_align(scores, *integers).path,
        lambda scores: seqfuse.ctc_beam_search(scores, integers[1], nbest=16).tokens,
    ]:
        for scores in (logits.round(), torch.zeros_like(logits)):
            assert torch.equal(run(scores.cuda()).cpu(), run(scores))


@pytest.mark.cuda
@pytest.mark.parametrize(("strategy", "lanes", "warps"), [("by_class", 2, 1), ("by_label", 128, 3)])
def test_forced_plans(strategy, lanes, warps):
    logits, targets, frames, counts = random_problem("cuda", 250, 4, 333, 140)
    with _plans.forced("ctc_align", strategy, lanes=lanes, warps=warps), _plans.recorded() as plans:
        check_alignment(logits, targets, frames, counts)
    assert f"{strategy} lanes={lanes} warps={warps}" in plans[0]
    with _plans.forced("ctc_greedy_decode", lanes=lanes):
        check_greedy(logits.round(), frames)
    want = seqfuse.ctc_beam_search(logits, frames, beam_width=40, nbest=40)
    with _plans.forced("ctc_beam_search", "global", warps=warps), _plans.recorded() as plans:
        got = seqfuse.ctc_beam_search(logits, frames, beam_width=40, nbest=40)
    assert "global" in plans[0]
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.cuda
def test_aligns_an_hour_of_speech():
    steps, labels = 180_000, 50_000
    targets = torch.randint(1, 32, (1, labels), device="cuda")
    starts = 2 * torch.randperm(steps // 2, device="cuda")[:labels].sort().values
    logits = torch.rand(steps, 1, 32, device="cuda")
    logits[:, 0, 0] += 2
    logits[starts, 0, targets[0]] += 4
    result = seqfuse.ctc_align(logits, targets, [steps], [labels])
    assert torch.equal(result.starts[0], starts) and torch.equal(result.ends[0], starts + 1)
