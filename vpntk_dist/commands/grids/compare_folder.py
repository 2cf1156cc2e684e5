"""The folder of a comparison: the shards that all methods share, and each method's private and public part."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from vpntk_dist.commands.run.chain import CLASSIFIER, MODEL, RELEASE, SHARDS, STATE, SYNTHETIC, TEST
from vpntk_dist.commands.steps import find_setting
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json

RECORD = "compare.json"
KIND = "comparison record"
EMPTY: Json = {"made": {}}
#: What only a rival makes: its charge's name, and its noisy result.
CHARGE = "charge.json"
RESULT = "result.safetensors"
_PUBLIC = (RELEASE, MODEL, SYNTHETIC, CLASSIFIER)
_TERMS = "terms"
#: Options that may change between two calls.
_FREE = ("source", "ledger")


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
        if made in _PUBLIC:
            return self.out / "public" / self.method / made
        return self.private / self.method / (made if Path(made).suffix else f"{made}.json")

    def is_due(self, made: str, options: Json) -> bool:
        """The terms cover all that a method's own outputs depend on."""
        if made in (SHARDS, TEST) and self._is_new(f"private/{made}", options):
            for name in {made, TEST}:
                shutil.rmtree(self.place(name), ignore_errors=True)
        return not self.place(made).exists()

    def require_terms(self, terms: Json) -> None:
        """Every method in a folder is run on the same terms."""
        self._is_new(_TERMS, terms)

    def begin(self) -> None:
        self._record("methods", list(dict.fromkeys([*self.methods(), self.method])))
        (self.private / self.method).mkdir(exist_ok=True)

    def methods(self) -> list[str]:
        """Those that have begun, in that order."""
        return self._records().get("methods", [])

    def _is_new(self, key: str, options: Json) -> bool:
        """Record options that differ from those before. Once a method has begun, refuse them."""
        before = self._records().get(key, {})
        options = json.loads(json.dumps(options, default=str))
        changed = [name for name in options if name not in _FREE and _recorded(before, name) != options[name]]
        if changed and before and (self.methods() or (self.place(SHARDS) / "ledger.json").exists()):
            flag = f"another --{changed[0].replace('_', '-')}"
            other = "other images, labels or persons" if changed[0] in (STATE, TEST) else flag
            raise UserError(
                f"{self.out} was made with {other}. Repeat the first command; only --methods may differ. "
                "A comparison in another --out is charged again."
            )
        if changed:
            self._record(key, options)
        return bool(changed)

    def _records(self) -> Json:
        return read_json(self.private / RECORD, KIND, EMPTY)["made"]

    def _record(self, key: str, value: object) -> None:
        write_json(self.private / RECORD, KIND, {"made": self._records() | {key: value}})


def _recorded(options: Json, name: str) -> object:
    """An option that is newer than the record had its default."""
    if name in options or name in (STATE, TEST):
        return options.get(name)
    return json.loads(json.dumps(find_setting(name).default, default=str))
