"""The options of the five stages, sorted and checked before any of them runs. `run` and `sweep` share this."""

import logging
from inspect import signature
from pathlib import Path

import torch

from vpntk_dist.api._steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.embedding.presets import load_preset
from vpntk_dist.synthesis.generators import load_generator
from vpntk_dist.synthesis.prompts import load_prompt
from vpntk_dist.workflows.packing import pack
from vpntk_shards import is_celeba, open_shards, splits

logger = logging.getLogger("vpntk")
#: These change how a stage runs and not what it makes, so a rerun may change them.
_FREE = {
    *(
        "backend",
        "precision",
        "batch_size",
        "workers",
        "budget",
        "classes_are_public",
        "cache",
        "fresh_ledger",
        "generator_is_public",
        "ntk_network",
    ),
    *("engine", "deepspeed_config", "micro_batch", "checkpoint_every"),
}


def decisive(options: Json) -> Json:
    """Those of a stage's options that decide what it makes."""
    return {name: value for name, value in options.items() if name not in _FREE}


def by_stage(steps: Steps) -> dict[str, Json]:
    return {step: options.keywords() for step, options in vars(steps).items()}


def check_sources(
    source: str | Path, test: str | Path | None, test_labels: str | Path | None, stages: dict[str, Json]
) -> None:
    packing, embedding = stages["pack"], stages["embed"]
    for path in (source, test):
        if path is not None and "://" not in str(path) and not Path(path).expanduser().exists():
            raise UserError(f"{path} does not exist. Check the path.")
    if test is not None and packing["test_fraction"] is not None:
        raise UserError("Give either --test or --test-fraction, not both.")
    if test_labels is not None and (test is None or is_packed(test)):
        raise UserError("--test-labels is for a --test that is not packed yet. Leave it out.")
    if is_packed(source):
        for name, value in packing.items():
            if name != "ledger" and value != signature(pack).parameters[name].default:
                raise UserError(
                    f"{source} is already packed, so --{name.replace('_', '-')} has no effect. Leave it out."
                )
    elif not (packing["classes"] or packing["task"] or embedding["classes_are_public"] or is_celeba(source)):
        raise UserError(
            "A release publishes the class names. Declare them with --classes, "
            "or confirm those in the data with --classes-are-public."
        )
    elif embedding["unit"] == "person" and not (packing["persons"] or packing["labels"]):
        raise UserError("--unit person needs to know who is in each image. Say so with --persons FILE.")


def check_options(stages: dict[str, Json]) -> None:
    """Find the later stages' mistakes before any privacy is spent."""
    embedding, fitting, sampling, scoring = (stages[name] for name in ("embed", "fit", "sample", "evaluate"))
    prompt = load_prompt(fitting["prompt"] or load_preset(embedding["preset"]).prompt)
    if prompt.output == "features" and (sampling["format"] == "folders" or scoring["classifier"] == "cnn"):
        raise UserError(
            "This preset yields feature vectors. For --format folders or --classifier cnn, use --preset images."
        )
    if fitting["generator"]:
        load_generator(fitting["generator"], torch.device("cpu"), 32)


def find_test(
    source: str | Path, test: str | Path | None, labels: str | Path | None, shards: str | Path, packing: Json
) -> tuple[str | Path, Json] | None:
    """Where the test images are, if there are any, and how to pack them into the training set's classes."""
    if test is None and (is_packed(source) or packing["split"] == "test" or "test" not in splits(source)):
        return None
    images = source if test is None else test
    if is_packed(images):
        return images, {}
    offered, same = splits(images), absolute(images) == absolute(source)
    if same and "test" not in offered:
        logger.warning("--test is the training set, so the scores will be too high. See --test-fraction.")
    # A table is not tried on another folder, where the same file names may stand for other images.
    if labels is None and (same or offered or is_celeba(images) or Path(images).is_file()):
        labels = packing["labels"]
    has_attributes = is_celeba(images) or labels is not None or offered or Path(images).is_file()
    task = packing["task"] if has_attributes else None
    classes = None if task else open_shards(shards).manifest.classes
    return images, {"task": task, "labels": labels, "classes": classes, "split": "test" if "test" in offered else None}


def is_packed(source: str | Path) -> bool:
    return "://" in str(source) or (Path(source) / "manifest.json").is_file()


def absolute(path: str | Path) -> str:
    return str(path) if "://" in str(path) else str(Path(path).expanduser().resolve())
