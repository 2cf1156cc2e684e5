"""The folder of a comparison: shared shards, and each method's part of the private and of the public side."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from vpntk_dist.commands.run.chain import MODEL, RELEASE, SHARDS, STATE, SYNTHETIC, TEST
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json

logger = logging.getLogger("vpntk")
RECORD, KIND = "compare.json", "comparison record"
EMPTY: Json = {"made": {}}
#: What only a rival makes: its charge's name, its noisy result, and a classifier.
CHARGE, RESULT, CLASSIFIER = "charge.json", "result.safetensors", "classifier"
SCORES, COST = "scores.json", "cost.json"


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
        return (
            self.out / ("public" if made in (RELEASE, MODEL, SYNTHETIC, CLASSIFIER) else "private") / self.method / made
        )

    def is_due(self, made: str, options: Json) -> bool:
        place, options = self.place(made), json.loads(json.dumps(options, default=str))
        records, key = self._records(), place.relative_to(self.out).as_posix()
        if place.exists():
            compared = [name for name in options if name not in ("source", "ledger")]
            changed = [name for name in compared if records.get(key, {}).get(name) != options[name]]
            if not changed:
                return False
            if made not in (SHARDS, TEST) or self.methods() or (place / "ledger.json").exists():
                raise _changed(place, changed[0])
            logger.info("%s is packed again, since its source or its options have changed.", place)
            for name in {made, TEST}:
                shutil.rmtree(self.place(name), ignore_errors=True)
        write_json(self.private / RECORD, KIND, {"made": records | {key: options}})
        return True

    def require_terms(self, terms: Json) -> None:
        """Every method in a folder is run on the same terms. They are free until the first has begun."""
        records = self._records()
        if self.methods():
            for name, value in json.loads(json.dumps(terms, default=str)).items():
                if records.get("terms", {}).get(name) != value:
                    raise _changed(self.out, name)
        else:
            write_json(
                self.private / RECORD, KIND, {"made": records | {"terms": json.loads(json.dumps(terms, default=str))}}
            )

    def begin(self) -> None:
        write_json(
            self.private / RECORD,
            KIND,
            {"made": self._records() | {"methods": list(dict.fromkeys([*self.methods(), self.method]))}},
        )
        self.place(COST).parent.mkdir(exist_ok=True)

    def methods(self) -> list[str]:
        """Those that have begun, in that order."""
        return self._records().get("methods", [])

    def _records(self) -> Json:
        return read_json(self.private / RECORD, KIND, EMPTY)["made"]


def _changed(place: Path, name: str) -> UserError:
    other = "other images, labels or persons" if name in (STATE, "test") else f"another --{name.replace('_', '-')}"
    return UserError(
        f"{place} was made with {other}. Repeat the first command; only --methods may differ. "
        "A comparison in another --out is charged again."
    )
