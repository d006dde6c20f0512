import dataclasses
import math
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seqfuse
from decoder_reference import Objective, random_model
from seqfuse import CTCDecoder, NGramModel, _plans
from support import DTYPES, scattered

LETTERS = ["_", " ", "a", "b"]
ALPHABETS = [
    {"labels": LETTERS},
    {"labels": ["a", "|", "é", ""], "blank": 3, "separator": "|"},
    {"labels": ["_", "▁a", "b", "▁ab", "a"]},
    {"labels": ["▁", "_", "ab", "a", "b"], "blank": 1},
    {"labels": ["_", " ", "a", "a", ""]},
]


@pytest.fixture(scope="module")
def decoder_for(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.arpa"

    def decoder_for(objective, beam_width):
        settings = dict(vars(objective))
        if objective.lm:
            path.write_text(objective.lm.arpa(), encoding="utf-8")
            settings["lm"] = NGramModel.from_arpa(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of hot words outside the lexicon
            return CTCDecoder(**settings, beam_width=beam_width)

    return decoder_for


def random_objective(random, alphabet=None):
    objective = Objective(**(alphabet or random.choice(ALPHABETS)))
    tokens = [token for token in range(len(objective.labels)) if token != objective.blank]
    spellings = [random.choices(tokens, k=random.randint(1, 3)) for _ in range(40)]
    words = sorted({word for spelling in spellings for word, _, _ in objective.words(spelling)})
    labels = sorted({objective.labels[token].replace(" ", "<space>") for token in tokens} - {""})

    def some(values):
        return random.sample(values, random.randint((len(values) + 1) // 2, len(values)))

    unit = random.choice([None, "word", "word", "token"])
    units = some(words if unit == "word" else labels)
    phrases = [" ".join(random.choices(words[:4], k=random.randint(1, 3))) for _ in range(4)]
    return dataclasses.replace(
        objective,
        lm=unit and random_model(random, units, random.randint(1, 4), pruned=True),
        lm_unit=unit or "word",
        lm_weight=random.choice([0, 0.5, 1.3]),
        bonus=random.choice([-1, 1.5, 4]),
        unknown_score=random.choice([-10, -1, 2, -math.inf if unit == "word" else 0]),
        lexicon=random.choice([None, None, some(words)]),
        hot_words=random.choice([[], phrases]),
        hot_weight=random.choice([10, 2, -3]),
    )


def assert_same(got, want, tolerance):
    """Hypotheses that nearly tie may come in either order."""
    assert [own.score for own in got] == pytest.approx([row[2] for row in want], abs=tolerance)
    rows = {row[0]: row for row in want}
    for own in got:
        _, tokens, score, acoustic, words = rows[own.text]
        assert (own.tokens, own.words) == (tokens, words)
        assert (own.score, own.acoustic_score) == pytest.approx((score, acoustic), abs=tolerance)


def spoken(labels, text, sharpness=8.0):
    """(T, 1, C) scores with a frame for each character. An underscore is a blank."""
    return sharpness * torch.eye(len(labels))[[labels.index(c) for c in text], None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(60))
def test_a_wide_beam_finds_what_all_paths_give(device, decoder_for, dtype, seed):
    objective = random_objective(Random(seed))
    scores = 2 * torch.randn(10 - len(objective.labels), 3, len(objective.labels), dtype=dtype)
    scores[2, 1, seed % 4] = -math.inf
    lengths = [len(scores), 4, seed % 3]
    results = decoder_for(objective, 1024)(scores.to(device), lengths, nbest=1024)
    for n, got in enumerate(results):
        want = objective.search(scores[: lengths[n], n])
        assert_same(got, want, 1e-10 if dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize("width", [1, 3, 32, 100])
@pytest.mark.parametrize("classes", [2, 7, 300])
def test_alone_it_is_the_plain_beam_search(device, width, classes):
    labels = [chr(0x4E00 + i) for i in range(classes)]
    scores = 3 * torch.randn(60, 3, classes, dtype=torch.float64, device=device)
    nbest = min(width, 20)
    want = seqfuse.ctc_beam_search(scores, [60, 41, 50], beam_width=width, nbest=nbest)
    results = CTCDecoder(labels, beam_width=width)(scores, [60, 41, 50], nbest=nbest)
    for n, got in enumerate(results):
        assert [own.tokens for own in got] == [row[row >= 0].tolist() for row in want.tokens[n]]
        assert [own.score for own in got] == pytest.approx(want.scores[n].tolist(), abs=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_a_narrow_beam_leaves_no_look_ahead_in_its_scores(device, decoder_for, seed):
    random = Random(seed)
    objective, width = random_objective(random), random.choice([1, 2, 8, 32])
    scores = 3 * torch.randn(80, 2, len(objective.labels), device=device)
    for got in decoder_for(objective, width)(scores, nbest=width):
        assert got
        assert len({own.text for own in got}) == len(got)
        assert [own.score for own in got] == sorted((own.score for own in got), reverse=True)
        for own in got:
            assert own.score - own.acoustic_score == pytest.approx(objective.text_score(own.tokens))
            assert own.text == " ".join(word for word, _, _ in objective.words(own.tokens))


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize(("strategy", "warps"), [("", 16), ("global", 8), ("", 1)])
def test_the_devices_agree(decoder_for, seed, strategy, warps):
    random = Random(seed)
    objective, width = random_objective(random), random.choice([1, 5, 32, 200])
    scores = 3 * torch.randn(300, 5, len(objective.labels), dtype=torch.float64)
    decoder = decoder_for(objective, width)
    with _plans.forced("ctc_decoder", strategy, warps=warps), _plans.recorded() as plans:
        results = decoder(scores.cuda())
    assert f"{strategy} threads={32 * warps}" in plans[0]
    for got, want in zip(results, decoder(scores), strict=True):
        assert_same(got, want, 1e-8)


@pytest.mark.parametrize("seed", range(12))
def test_chunks_give_the_result_of_one_call(device, decoder_for, seed):
    random = Random(seed)
    objective = random_objective(random)
    decoder, frames = decoder_for(objective, 8), random.choice([40, 3300])
    scores = 4 * torch.randn(frames, 3, len(objective.labels), device=device)
    stream, done = decoder.stream(3), [0, 0, 0]
    assert [got[0].text for got in stream.results()] == [""] * 3
    for _ in range(12):
        lengths = [random.choice([0, 1, frames // 12, frames // 12, frames // 12]) for _ in done]
        chunk = torch.full((frames // 12, *scores.shape[1:]), math.nan, device=device)
        for n, length in enumerate(lengths):
            chunk[:length, n] = scores[done[n] : done[n] + length, n]
            done[n] += length
        stream.feed(chunk, torch.tensor(lengths, device=device))
        assert stream.results(nbest=4) == decoder(scores, done, nbest=4)


@pytest.mark.cuda
def test_only_the_results_wait_for_the_gpu():
    decoder = CTCDecoder(LETTERS, lm=NGramModel.estimate([["ab", "a"]], 2))
    scores, lengths = torch.randn(1100, 2, 4).cuda(), torch.tensor([1100, 700]).cuda()
    searches, busy = [decoder.stream(2), decoder.stream(2)], torch.cuda.Event()
    for search in searches:  # the first loads the kernels and copies the model
        torch.cuda._sleep(10**9 if search is searches[1] else 0)
        busy.record()
        for frames in lengths, [1100, 700], None:
            search.feed(scores, frames)
    assert not busy.query()
    assert searches[1].results(nbest=3) == searches[0].results(nbest=3)


@pytest.mark.cuda
@pytest.mark.parametrize("first", ["cpu", "cuda"])
def test_chunks_may_come_from_any_device_stream_and_mode(first):
    decoder = CTCDecoder(LETTERS, lm=NGramModel.estimate([["ab", "a"]], 2))
    scores, search = torch.randn(120, 2, 4, device="cuda"), decoder.stream(2)
    with torch.inference_mode():
        search.feed(scores[:30].to(first))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        chunk = torch.zeros_like(scores[30:60])
        torch.cuda._sleep(10**7)
        search.feed(chunk.copy_(scores[30:60]))
        chunk.zero_()
    search.feed(scores[60:90].cpu(), torch.tensor([30, 30]).cuda())
    search.feed(scores[90:])
    assert search.results(nbest=3) == decoder(scores.to(first), nbest=3)


@pytest.mark.parametrize("lm_unit", ["word", "token"])
def test_a_long_input_keeps_its_text_times_and_score(device, lm_unit):
    random = Random(0)
    words = random.choices(["ab", "ba", "a", "bab"], k=1500)
    frames = "".join(f"{word} {'_' * random.choice([0] * 200 + [1, 2500])}" for word in words)
    scores = (spoken(LETTERS, frames, 12) + torch.randn(len(frames), 1, 4)).to(device)
    units = words if lm_unit == "word" else list(" ".join(words))
    lm = NGramModel.estimate([units], 3)
    [[got]] = CTCDecoder(LETTERS, lm=lm, lm_unit=lm_unit)(scores)
    assert got.text == " ".join(words)
    assert all(frames[start:end] == text for text, start, end in got.words)
    loss = seqfuse.ctc_loss(
        scores.double(),
        torch.tensor([got.tokens]),
        [len(frames)],
        [len(got.tokens)],
        reduction="sum",
    )
    assert got.acoustic_score == pytest.approx(-loss.item(), abs=1)


def test_words_have_the_frames_of_the_alignment(device):
    frames = "".join(Random(0).choices("__ab ", k=200))
    scores = (spoken(LETTERS, frames, 5) + torch.randn(200, 1, 4)).to(device)
    [[got]] = CTCDecoder(LETTERS)(scores)
    aligned = seqfuse.ctc_align(scores, torch.tensor([got.tokens]), [200], [len(got.tokens)])
    words = Objective(LETTERS).words(got.tokens)
    assert got.words == [(w, aligned.starts[0, a], aligned.ends[0, b]) for w, a, b in words]


def test_a_hot_phrase_survives_a_narrow_beam(device):
    scores = spoken(LETTERS, "aba_ b_a b", 3).to(device)
    assert CTCDecoder(LETTERS, beam_width=4)(scores)[0][0].text == "aba ba b"
    [[got]] = CTCDecoder(LETTERS, hot_words=["ab  bab"], beam_width=8)(scores)
    assert (got.text, got.score - got.acoustic_score) == ("ab bab", pytest.approx(10))


def test_a_heavy_model_does_not_prefer_silence(device):
    text = "ab ba aa bb"
    lm = NGramModel.estimate([text.split()] * 99, 2)
    decoder = CTCDecoder(LETTERS, lm=lm, lm_weight=20, beam_width=8)
    assert decoder(spoken(LETTERS, "ab ba a_a b_b", 14).to(device))[0][0].text == text


def test_a_lexicon_leaves_a_result_in_the_middle_of_a_word(device):
    decoder = CTCDecoder(LETTERS, lexicon=["b", "abababab"], beam_width=2)
    scores = spoken(LETTERS, "b abababab").to(device)
    assert [decoder(scores[:end])[0][0].text for end in (7, 10)] == ["b", "b abababab"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_dtype_and_strides(device, dtype):
    decoder = CTCDecoder(LETTERS, lm=NGramModel.estimate([["ab", "a"]], 2))
    scores = torch.randn(30, 2, 4, device=device).to(dtype)
    want = decoder(scores if dtype == torch.float64 else scores.float(), nbest=3)
    assert decoder(scattered(scores).requires_grad_(), nbest=3) == want
    assert decoder(scores.transpose(0, 1).contiguous().transpose(0, 1), nbest=3) == want


def test_empty_and_impossible_input(device):
    decoder = CTCDecoder(LETTERS)
    assert decoder(torch.zeros(5, 0, 4, device=device)) == []
    assert decoder(torch.zeros(0, 1, 4, device=device), nbest=2) == [[("", [], 0, 0, [])]]
    scores = torch.randn(1100, 4, 4, device=device)
    scores[3, 0], scores[3, 1, 2], scores[3, 2, 2] = -math.inf, math.inf, math.nan
    impossible, infinite, nan, sound = decoder(scores)
    assert impossible == infinite == []
    assert math.isnan(nan[0].score)
    assert [sound] == decoder(scores[:, 3:])
    assert CTCDecoder(["_"])(scores[:, 3:, :1])[0][0].text == ""


@given(st.integers(0))
def test_pickles_decode_alike(decoder_for, seed):
    objective = random_objective(Random(seed))
    decoder, scores = decoder_for(objective, 4), torch.randn(30, 2, len(objective.labels))
    assert pickle.loads(pickle.dumps(decoder))(scores, nbest=4) == decoder(scores, nbest=4)


def test_threads_share_a_decoder_and_a_stream(device):
    decoder = CTCDecoder(LETTERS, lm=NGramModel.estimate([["ab", "a"]], 2), hot_words=["ba"])
    scores = torch.randn(100, 20, 4, device=device)
    stream = decoder.stream(20)
    with ThreadPoolExecutor(4) as pool:
        alone = [got for [got] in pool.map(decoder, scores.split(1, dim=1))]
        list(pool.map(stream.feed, [scores] * 4))
    assert alone == decoder(scores)
    assert stream.results() == decoder(scores.repeat(4, 1, 1))


def test_a_stream_outlives_its_decoder_and_a_bad_chunk(device):
    stream = CTCDecoder(LETTERS, lm=NGramModel.estimate([["ab"]], 2)).stream(1)
    scores = spoken(LETTERS, "ab ").to(device)
    stream.feed(scores)
    with pytest.raises(RuntimeError, match="input_lengths is 4 for sample 0"):
        stream.feed(scores, [4])
    with pytest.raises(RuntimeError, match=r"needs \(T, 1, 4\)"):
        stream.feed(scores.repeat(1, 2, 1))
    stream.feed(scores)
    assert stream.results()[0][0].words == [("ab", 0, 2), ("ab", 3, 5)]


CAPITALS = NGramModel.estimate([["A", "B", "AB"]], 2)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"lm": CAPITALS}, ValueError, "only 0 of the language model's 3 words.*letter case"),
        ({"lm": CAPITALS, "lm_unit": "token"}, ValueError, "only 0 of the 3 labels.*letter case"),
        ({"lexicon": ["AB"]}, ValueError, 'lexicon\'s 1 words, and not "AB"'),
        ({"lexicon": []}, ValueError, "no words"),
        ({"lexicon": ["ab a b"]}, ValueError, "single words"),
        ({"lexicon": "words.txt"}, TypeError, "lexicon is one str"),
        ({"hot_words": "ab"}, TypeError, "hot_words is one str"),
        ({"lm": "model.arpa"}, TypeError, "NGramModel"),
        ({"lm_unit": "char"}, ValueError, "'word' or 'token'"),
        ({"blank": 4}, ValueError, "blank is 4"),
        ({"lm_weight": -1}, ValueError, "lm_weight is -1"),
        ({"bonus": math.nan}, ValueError, "bonus is nan"),
        ({"beam_width": 0}, ValueError, "beam_width is 0"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        CTCDecoder(LETTERS, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hot_words": ["ab", "a Bc"]}, '1 of the hot words, such as "Bc"'),
        ({"hot_words": ["ab"], "lexicon": ["a"]}, "the lexicon lacks them"),
        ({"hot_words": ["ab"], "separator": "|"}, "no label is the separator"),
        ({"lm": CAPITALS, "lexicon": ["a"]}, "only 0 of the lexicon's"),
    ],
)
def test_likely_mistakes_are_warned_of(settings, message):
    with pytest.warns(UserWarning, match=message):
        CTCDecoder(LETTERS, **settings)


@pytest.mark.parametrize(
    ("scores", "nbest", "error", "message"),
    [
        (torch.zeros(3, 1, 5), 1, RuntimeError, "a class for each label"),
        (torch.zeros(3, 4), 1, RuntimeError, r"needs \(T, N, C\)"),
        (torch.zeros(3, 1, 4).long(), 1, TypeError, "dtype Long"),
        (torch.zeros(3, 1, 4).numpy(), 1, TypeError, "needs to be a tensor"),
        (torch.zeros(3, 1, 4), 33, ValueError, "nbest is 33"),
    ],
)
def test_bad_calls_are_named(scores, nbest, error, message):
    with pytest.raises(error, match=message):
        CTCDecoder(LETTERS)(scores, nbest=nbest)
