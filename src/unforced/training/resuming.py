"""Whether a recipe is that of the run found in its folder."""

import logging
import os
from dataclasses import asdict, fields, replace
from typing import Any

from unforced.errors import UsageError
from unforced.recipe import Recipe
from unforced.training.folder import CONTROL, RunFolder
from unforced.training.stages import BUDGETS, given_options

log = logging.getLogger("unforced")

FREE_TO_CHANGE = {
    *("source", "target", "data", "valid_source", "valid_target", "valid_data", "encoding"),
    *("source_column", "target_column", "turn_separator", "images"),
    *("method", "steps", "minutes", "stages", "control"),
    *("out", "device", "precision", "tensorboard"),
}
"""The data is known by its content, and stages are checked one by one."""


def resumed_recipe(recipe: Recipe, digests: dict[str, str], folder: RunFolder) -> Recipe:
    """The recipe, with what it leaves open taken from the run. Refuses any other run's."""

    def refuse(difference: str) -> UsageError:
        return UsageError(
            f"{folder.path} holds a run with {difference}, and is left as it is. Choose another "
            f"--out; add --model {folder.path} to start from its weights"
        )

    saved = folder.recipe
    if recipe.model.name != saved.model.name and _same_folder(recipe.model.name, folder):
        raise UsageError(
            f"--model and --out are both {folder.path}. To start from its weights, choose a new "
            f"--out; to resume it, give --model {saved.model.name}"
        )
    before = _settings(saved)
    for key, value in _settings(recipe).items():
        if value != before[key] and (value is not None or key == "reward"):
            raise refuse(f"{key.removesuffix('.name')} = {before[key]!r}, not {value!r}")
    for part, word in (("train", "training"), ("valid", "validation")):
        if digests[part] != folder.identity[part]:
            raise refuse(f"other {word} data")
    begun = saved.method[: len(folder.stages)]
    if recipe.method[: len(begun)] != begun:
        raise refuse(f"the stages {','.join(begun)}, to which others can only be appended")
    for stage in folder.trained:
        if folder.notes(stage, "best")["step"] and not folder.has(stage, "state"):
            raise refuse(f"no state.safetensors to resume {stage} from")
    if "<lambda>" in (saved.reward or ""):
        log.warning("one lambda cannot be told from another: the reward is taken to be the same")
    kept = [one.name for one in fields(recipe) if one.name not in FREE_TO_CHANGE]
    return replace(
        recipe,
        **{name: getattr(saved, name) for name in kept},
        stages=_stage_options(recipe, saved, len(begun)),
        steps=(),
        minutes=(),
        # A control that is already there is kept in step, or later verdicts would lean on it.
        control=recipe.control or folder.has(CONTROL, "best"),
    )


def _same_folder(name: str, folder: RunFolder) -> bool:
    return RunFolder(name).exists() and RunFolder(name).path.samefile(folder.path)


def _stage_options(recipe: Recipe, saved: Recipe, begun: int) -> tuple[dict[str, Any], ...]:
    """What the user set. A stage that was planned and has not begun also keeps its budget."""
    options = given_options(recipe)
    for index in range(begun, min(len(options), len(saved.stages))):
        same = recipe.method[index] == saved.method[index]
        if same and not any(key in options[index] for key in BUDGETS):
            options[index] |= {
                key: one for key, one in saved.stages[index].items() if key in BUDGETS
            }
    return tuple(options)


def _settings(recipe: Recipe) -> dict[str, Any]:
    names = [one.name for one in fields(recipe) if one.name not in {*FREE_TO_CHANGE, "model"}]
    model = {f"model.{key}": value for key, value in asdict(recipe.model).items()}
    model["model.name"] = os.path.normpath(recipe.model.name)
    return model | {name: getattr(recipe, name) for name in names}
