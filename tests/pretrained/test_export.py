"""An export gives the run's outputs, in transformers alone and in `unforced.load`."""

import json
import re
import subprocess
import sys
import textwrap

import pytest
from checkpoints import checkpoint
from toys import command, number_pairs, train_tiny

import unforced

VALID = number_pairs(4, seed=1)
INPUTS = [source for source, _ in VALID]
TINY = [("t5", None), ("t5", 2), ("bart", 2), ("marian", None), ("gpt2", 2), ("chat", None)]
REAL = [
    ("google-t5/t5-small", None),
    ("google/flan-t5-small", 4),
    ("facebook/bart-base", 4),
    ("distilbert/distilgpt2", None),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 4),
]

# Runs the code in each model card on each input, and prints what that prints.
SCRIPT = """
import json, sys
cards, inputs = json.load(sys.stdin)
outputs = []
for card in cards:
    loading, _, use = card.partition('text = "Your text"')
    outputs.append([])
    exec(loading, names := {"print": outputs[-1].append})
    for text in inputs:
        exec(use, names | {"text": text})
assert "unforced" not in sys.modules and "peft" not in sys.modules
print(json.dumps(outputs))
"""


@pytest.mark.parametrize(
    "cases", [TINY, *(pytest.param([c], marks=pytest.mark.slow) for c in REAL)]
)
def test_transformers_reproduces_the_validation_outputs_in_a_new_process(tmp_path, cases):
    cards, wanted = [], []
    for number, (name, lora) in enumerate(cases):
        options = {"model": name, "steps": [6, 1], "set": {"stages.1.batch_size": 2}}
        if "/" not in name:
            options = {"model": checkpoint(name), "steps": [6, 1]}
            options["set"] = {"stages.0.learning_rate": 1e-2}
        options |= {"data": number_pairs(40), "valid_data": VALID, "max_output_tokens": 8}
        options |= {"lora": lora, "prefix": "eins ", "reward": "exact", "precision": "fp32"}
        run = unforced.train(out=tmp_path / f"run{number}", **options)
        assert run.results["mle"].step > 0
        wanted.append([entry["samples"] for entry in run.log if entry.get("best")][-1])

        place = unforced.export(run, tmp_path / f"export{number}")
        assert unforced.load(place, precision="fp32").generate(INPUTS, beam=1) == wanted[-1]
        card = (place / "README.md").read_text(encoding="utf-8")
        cards.append(textwrap.dedent(re.search("alone:\n(.*?)\n## ", card, re.DOTALL)[1]))
    stdin = json.dumps([cards, INPUTS])
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], input=stdin, cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == wanted


def test_an_export_of_our_own_model_has_no_training_state(tmp_path):
    run = train_tiny(tmp_path / "run", method="mle,reinforce", steps=[30, 2])
    result = command("export", run.path, tmp_path / "export", "--stage", "mle")
    assert (result.returncode, result.stdout) == (0, f"{tmp_path / 'export'}\n")
    assert len(list((tmp_path / "export").rglob("*.safetensors"))) == 1
    exported = unforced.load(tmp_path / "export").candidates(INPUTS)
    assert exported == run.load("mle").candidates(INPUTS)
    card, best = (tmp_path / "export" / "README.md").read_text(), run.results["mle"]
    assert f"| mle | {best.step} | bleu | {best.scores['bleu']:.4g} |" in card
    assert 'tokenizer = "word"' in card
    assert train_tiny(tmp_path / "next", model=tmp_path / "export", steps=1).stages


def test_an_export_writes_over_nothing(tmp_path):
    run = train_tiny(tmp_path / "run", method="mle", steps=1)
    with pytest.raises(unforced.UsageError, match="is not empty"):
        unforced.export(run, tmp_path)
    with pytest.raises(unforced.UsageError, match="unknown stage 'ppo'"):
        unforced.export(run, tmp_path / "export", "ppo")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    (tmp_path / "empty").mkdir()
    assert unforced.load(unforced.export(run, tmp_path / "empty")).generate(["eins"])


def test_a_bare_checkpoint_gets_the_task_that_suits_it():
    tasks = [unforced.load(checkpoint(name)).task.recipe.task for name in ("t5", "gpt2", "chat")]
    assert tasks == ["seq2seq", "lm", "seq2seq"]
    prefixed = unforced.load(checkpoint("t5"), prefix="eins ").candidates(["zwei"], beam=1)
    assert prefixed == unforced.load(checkpoint("t5")).candidates(["eins zwei"], beam=1)


def test_an_exported_dialogue_model_keeps_its_turn_separator(tmp_path):
    (path := tmp_path / "chat.txt").write_text("".join(f"{a} | {b}\n" for a, b in number_pairs(30)))
    options = {"task": "dialogue", "turn_separator": "|", "steps": 0, "max_output_tokens": 4}
    run = unforced.train(target=path, model=checkpoint("gpt2"), out=tmp_path / "run", **options)
    task = unforced.load(unforced.export(run, tmp_path / "export")).task
    assert task.prompts(["eins | zwei"]).examples.sources == ["eins\nzwei"]
