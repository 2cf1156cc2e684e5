"""The folder of a comparison: shared shards, each method's private and public part, and what it took to make."""

import ctypes
import gc
import json
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from vpntk_dist.commands.run.chain import MODEL, RELEASE, SHARDS, STATE, SYNTHETIC, TEST
from vpntk_dist.commands.steps import find_setting
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json

logger = logging.getLogger("vpntk")
RECORD = "compare.json"
KIND = "comparison record"
EMPTY: Json = {"made": {}}
#: What only a rival makes: its charge's name, its noisy result, and a classifier.
CHARGE = "charge.json"
RESULT = "result.safetensors"
CLASSIFIER = "classifier"
SCORES = "scores.json"
COST = "cost.json"
_PUBLIC = (RELEASE, MODEL, SYNTHETIC, CLASSIFIER)
_COST_KIND = "cost record"
#: Memory is looked at this often.
_WATCH_SECONDS = 0.02


@dataclass(frozen=True)
class MethodFolder:
    out: Path
    method: str = ""
    ledger: Path | None = None

    @property
    def private(self) -> Path:
        return self.out / "private"

    def place(self, made: str) -> Path:
        if made in (SHARDS, TEST):
            return self.private / made
        return self.out / ("public" if made in _PUBLIC else "private") / self.method / made

    def is_due(self, made: str, options: Json) -> bool:
        place = self.place(made)
        options = _as_stored(options)
        key = place.relative_to(self.out).as_posix()
        if place.exists():
            before = self._records().get(key, {})
            compared = [name for name in options if name not in ("source", "ledger")]
            changed = [name for name in compared if _recorded(before, name) != options[name]]
            if not changed:
                return False
            if made not in (SHARDS, TEST) or self.methods() or (place / "ledger.json").exists():
                raise _changed(place, changed[0])
            logger.info("%s is packed again, since its source or its options have changed.", place)
            for name in {made, TEST}:
                shutil.rmtree(self.place(name), ignore_errors=True)
        self._record(key, options)
        return True

    def require_terms(self, terms: Json) -> None:
        """Every method in a folder is run on the same terms. They are free until the first has begun."""
        if not self.methods():
            self._record("terms", _as_stored(terms))
        before = self._records().get("terms", {})
        for name, value in _as_stored(terms).items():
            if before.get(name) != value:
                raise _changed(self.out, name)

    def begin(self) -> None:
        self._record("methods", list(dict.fromkeys([*self.methods(), self.method])))
        self.place(COST).parent.mkdir(exist_ok=True)

    def methods(self) -> list[str]:
        """Those that have begun, in that order."""
        return self._records().get("methods", [])

    def _records(self) -> Json:
        return read_json(self.private / RECORD, KIND, EMPTY)["made"]

    def _record(self, key: str, value: object) -> None:
        write_json(self.private / RECORD, KIND, {"made": self._records() | {key: value}})


def _as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _recorded(options: Json, name: str) -> object:
    """An option that is newer than the record had its default."""
    if name in options or name == STATE:
        return options.get(name)
    return _as_stored(find_setting(name).default)


def _changed(place: Path, name: str) -> UserError:
    other = "other images, labels or persons" if name in (STATE, "test") else f"another --{name.replace('_', '-')}"
    return UserError(
        f"{place} was made with {other}. Repeat the first command; only --methods may differ. "
        "A comparison in another --out is charged again."
    )


def read_cost(file: Path) -> Json:
    names = ("seconds", "cpu_seconds", "peak_memory_mb", "peak_gpu_memory_mb")
    saved = read_json(file, _COST_KIND, names) if file.exists() else {}
    return {name: saved.get(name, 0.0) for name in names}


@contextmanager
def measured(file: Path, device: torch.device) -> Iterator[None]:
    """Add the block's cost to the record, also if it is interrupted. Memory is the whole process's resident size."""
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # Otherwise glibc keeps what the method before has freed.
            ctypes.CDLL(None).malloc_trim(0)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    cost = read_cost(file)
    process = psutil.Process()
    ended = threading.Event()

    def watch() -> None:
        while True:
            cost["peak_memory_mb"] = max(cost["peak_memory_mb"], process.memory_info().rss / 1e6)
            if ended.wait(_WATCH_SECONDS):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    wall = time.perf_counter()
    cpu = _cpu_seconds(process)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        cost["seconds"] += time.perf_counter() - wall
        cost["cpu_seconds"] += _cpu_seconds(process) - cpu
        if device.type == "cuda":
            cost["peak_gpu_memory_mb"] = max(cost["peak_gpu_memory_mb"], torch.cuda.max_memory_allocated(device) / 1e6)
        write_json(file, _COST_KIND, cost)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system
