import shutil

import pytest
from evaluation.scripted import dictate, wrong_every
from toys import number_pairs, train_tiny

import unforced

TEST = number_pairs(200, seed=3, longest=7)
HALF, FIFTH = wrong_every(2), wrong_every(5)


def verdict(run, monkeypatch, *, mle=HALF, reinforce, control=HALF, **options):
    dictate(monkeypatch, mle=mle, reinforce=reinforce, control=control)
    return unforced.evaluate(run, data=TEST, **options).verdicts[0]


@pytest.mark.parametrize(
    ("reinforce", "control", "outcome", "words"),
    [
        (FIFTH, HALF, "better", "also beats going on with mle"),
        (FIFTH, wrong_every(5, 1), "no gain", "more training may be all"),
        (wrong_every(2, 1), HALF, "no gain", "no more than chance"),
        (wrong_every(1), HALF, "worse", "is worse than mle"),
        (
            lambda *a: (FIFTH if a[2].beam == 1 else HALF)(*a),
            HALF,
            "greedy only",
            "With beam search",
        ),
        (
            FIFTH,
            lambda *a: (HALF if a[2].beam == 1 else FIFTH)(*a),
            "greedy only",
            "better than control with greedy",
        ),
        (lambda text, row, search: "one two three four", HALF, "collapsed", "are distinct"),
        (lambda text, row, search: text[:5], HALF, "collapsed", "characters"),
        (lambda text, row, search: f"{text} {text} {text}", HALF, "collapsed", "are repeats"),
    ],
)
def test_each_outcome(translator, monkeypatch, reinforce, control, outcome, words):
    found = verdict(translator, monkeypatch, reinforce=reinforce, control=control)
    assert found.outcome == outcome
    assert words in found.summary
    assert not any("not ruled out" in note for note in found.notes)


def test_a_fall_in_an_error_rate_is_a_gain(translator, monkeypatch):
    assert verdict(translator, monkeypatch, reinforce=FIFTH, metric="wer").outcome == "better"


def test_without_a_control_extra_training_is_not_ruled_out(translator, monkeypatch, tmp_path):
    run = shutil.copytree(translator.path, tmp_path / "run")
    shutil.rmtree(run / "stages" / "control")
    found = verdict(run, monkeypatch, reinforce=FIFTH, beam=1)
    assert found.outcome == "better"
    assert "Extra training was not ruled out: train again with --control." in found.notes


def test_gaming_shows_beside_the_gain(translator, monkeypatch):
    def padded(reference, row, search):
        return reference + " nine ten eleven"

    found = verdict(
        translator,
        monkeypatch,
        mle=wrong_every(1),
        control=wrong_every(1),
        reinforce=padded,
        metric="chrf",
        beam=1,
    )
    assert found.outcome == "better"
    assert any(note.startswith("Worse by other measures") and "wer" in note for note in found.notes)
    assert any("longer" in note for note in found.notes)


def test_a_fall_shows_in_a_measure_whose_name_begins_as_the_deciding_one(translator, monkeypatch):
    def words(outputs, sources, references):
        return [len(text.split()) for text in outputs]

    def words_saved(outputs, sources, references):
        return [-len(text.split()) for text in outputs]

    def padded(reference, row, search):
        return reference + " nine ten eleven"

    found = verdict(translator, monkeypatch, reinforce=padded, metric=[words, words_saved], beam=1)
    assert any(note.startswith("Worse by other") and "words_saved" in note for note in found.notes)


def continued(translator, out, **options):
    data = {"data": number_pairs(300), "valid_data": number_pairs(60, seed=1)}
    return train_tiny(out, model=translator, method="reinforce", **data, **options)


def test_true_rewards_are_a_gain_and_shuffled_ones_are_none(translator, tmp_path):
    outcomes = []
    for shuffled in (False, True):
        settings = {"stages.0.shuffle_rewards": shuffled, "stages.0.learning_rate": 2e-3}
        run = continued(
            translator, tmp_path / str(shuffled), steps=80, reward="rougeL", set=settings
        )
        outcomes.append(unforced.evaluate(run, data=number_pairs(300, seed=4)).verdicts[0].outcome)
    assert outcomes == ["better", "no gain"]


def test_a_generator_that_its_reward_collapses_is_reported_as_collapsed(translator, tmp_path):
    def loves_one(outputs, sources, references):
        return [text.split().count("one") / 8 for text in outputs]

    settings = {"stages.0.learning_rate": 0.02}
    run = continued(translator, tmp_path / "run", steps=40, reward=loves_one, set=settings)
    assert "<h2>Collapsed</h2>" in (run.path / "report.html").read_text("utf-8")
    assert unforced.evaluate(run, data=TEST).verdicts[0].outcome == "collapsed"


def test_a_ruinous_rate_keeps_the_start_and_says_so(translator, tmp_path, caplog):
    run = continued(translator, tmp_path / "run", steps=20, set={"stages.0.learning_rate": 1.0})
    first, *later = (entry["valid"]["bleu"] for entry in run.log if "valid" in entry)
    assert max(later) < first
    assert "nothing was gained" in caplog.text
    assert run.generate(["eins zwei"]) == translator.generate(["eins zwei"])
    found = unforced.evaluate(run, data=TEST, beam=1).verdicts[0]
    assert (found.outcome, "the same model as start" in found.summary) == ("no gain", True)
