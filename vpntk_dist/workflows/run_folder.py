"""The folder that `run` fills: a private and a public side, and a record of the options behind each output."""

import json
from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, require_new, write_json

RECORD = "private/run.json"
SHARDS, TEST, SCORES = "private/shards", "private/test", "private/scores.json"
RELEASE, MODEL, SYNTHETIC = "public/release", "public/model", "public/synthetic"
_CHAIN = (SHARDS, RELEASE, MODEL, SYNTHETIC, SCORES)
#: The outputs that are made from each output.
_LATER = {made: _CHAIN[place + 1 :] for place, made in enumerate(_CHAIN)} | {TEST: (SCORES,)}


def prepare(out: Path) -> None:
    """Start a run in a new folder, or accept that of an earlier run."""
    if not (out / RECORD).exists():
        require_new(out)
        out.mkdir(parents=True, exist_ok=True)
        (out / "private").mkdir(0o700)
        write_json(out / RECORD, "run record", {"stages": {}})


def describe(out: Path) -> Json:
    record = _read(out)
    done = [made for made in (*_CHAIN[:1], TEST, *_CHAIN[1:]) if (out / made).exists()]
    return {"kind": "run", "format_version": record["format_version"], "done": done}


def is_due(out: Path, made: str, options: Json) -> bool:
    """Whether an output is still to be made. If it exists, other options than its own are refused, not ignored."""
    stages, options = _read(out)["stages"], json.loads(json.dumps(options, default=str))
    if not (out / made).exists():
        if stale := [str(out / later) for later in _LATER[made] if (out / later).exists()]:
            raise UserError(
                f"{out / made} is missing, and a new one would not match what was made from it. "
                f"Restore it, choose another --out, or remove {', '.join(stale)}."
            )
        write_json(out / RECORD, "run record", {"stages": stages | {made: options}})
        return True
    before = stages.get(made, {})
    if changed := [name for name in options if before.get(name) != options[name]]:
        was = "the default" if before.get(changed[0]) is None else repr(before[changed[0]])
        raise UserError(
            f"{out / made} was made with another value of {changed[0].replace('_', '-')} ({was}). "
            "Repeat the first command, or choose another --out."
        )
    return False


def _read(out: Path) -> Json:
    return read_json(out / RECORD, "run record", ["stages"])
