"""A rival that reads the private images at every step, as a cell of `compare`."""

import secrets
import shutil
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import torch

from vpntk_dist.commands.evaluate import evaluate
from vpntk_dist.commands.grids.cell import Cell
from vpntk_dist.commands.grids.compare_folder import CHARGE, RESULT
from vpntk_dist.commands.grids.pages import RIVAL_CLASSIFIER, write_rival_statement
from vpntk_dist.commands.grids.rival_rows import SIZE, drawn_images, enlarged, read_features, read_pixels, units_of
from vpntk_dist.commands.run.chain import CLASSIFIER, SYNTHETIC
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.locks import holding
from vpntk_dist.common.monitor import quiet
from vpntk_dist.common.registry import RIVALS
from vpntk_dist.common.storage import Json, new_folder, read_json, write_json
from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors
from vpntk_dist.engine.drawing.set_formats import PREVIEW, PREVIEW_CLASSES, PREVIEW_COLUMNS, sheet
from vpntk_dist.evaluation.image_sets import Rows
from vpntk_dist.evaluation.judges import class_indices
from vpntk_dist.evaluation.metrics import score
from vpntk_dist.methods.rivals.dp_sgd import Head
from vpntk_dist.methods.rivals.mechanism import Mechanism, PrivateRows, Rival, calibrate_spends
from vpntk_dist.privacy.accountant import Spend
from vpntk_dist.privacy.custody import warn_custodian
from vpntk_dist.privacy.ledger import Ledger
from vpntk_shards import write_shards

_CHARGE = "charge record"
_REHEARSAL_ROWS = 8
#: A private value is held as a byte and as floats.
_MEMORY_PER_VALUE = 8
#: The most that a tar's headers, its padding and a PNG's frame add to an image's bytes.
_DISK_OVERHEAD = 6000
#: The two rounds of a rival's charge.
_TRAINING = 0
_RESULT = 1


class RivalCell(Cell):
    """Its charge has two rounds. The first pays for the training, and the second lets its result leave the process.

    So a training that was interrupted has shown nothing, and starts again under the same charge.
    """

    @property
    def method(self) -> str:
        return self.name

    @cached_property
    def rival(self) -> Rival:
        return RIVALS.load(self.name)

    @cached_property
    def spends(self) -> list[Spend]:
        steps = self.chain.steps
        rival = self.rival
        return calibrate_spends(
            steps.embed.guarantee(), rival.rate, steps.fit.steps or rival.steps, mean=rival.side is None
        )

    def is_paid(self) -> bool:
        return self.output.exists() or self.chain.place(RESULT).exists() or self._pending(self.ledger()) is not None

    def rehearse(self) -> None:
        """Two steps on made-up rows of the real shape, after the checks of what the real rows will need."""
        rival = self.rival
        manifest = self.shards.manifest
        steps = self.chain.steps
        classes = len(manifest.classes)
        channels = 1 if manifest.grey else 3
        if classes > rival.most_classes:
            raise UserError(
                f"{self.name} takes at most {rival.most_classes:,} classes, and there are {classes:,}. "
                "Join classes, or leave it out of --methods."
            )
        units_of(self.shards, steps.embed.guarantee().unit)
        if rival.side is None:
            values = torch.rand(_REHEARSAL_ROWS, self._test_features.values.shape[1])
        else:
            side = rival.side(self._size)
            values = torch.randint(256, (_REHEARSAL_ROWS, channels, side, side), dtype=torch.uint8)
        needed = _MEMORY_PER_VALUE * manifest.count * values[0].numel()
        if needed > psutil.virtual_memory().available:
            raise UserError(
                f"{self.name} holds every image in memory, and the {needed / 1e9:.1f} GB for that are not free. "
                "Choose a smaller --size, or leave it out of --methods."
            )
        room = steps.sample.count * (3 * self._size**2 + _DISK_OVERHEAD)
        if shutil.disk_usage(self.chain.folder.private).free < room:
            raise UserError(f"The disk lacks the {room / 1e6:,.0f} MB that {self.name} may write. Lower --count.")
        *first, training = self.spends
        with quiet():
            rows = PrivateRows(values, torch.arange(_REHEARSAL_ROWS) % classes, np.arange(_REHEARSAL_ROWS), classes)
            self._train(rows, [*first, replace(training, steps=2)], 1)

    def make(self) -> None:
        if self.output.exists():
            return
        if not self.chain.place(RESULT).exists():
            self._release(self._rows())
        result = read_tensors(self.chain.place(RESULT))
        classes = self.shards.manifest.classes
        description = {
            "method": self.name,
            **asdict(self.chain.steps.embed.guarantee()),
            "spends": [asdict(spend) for spend in self.spends],
            "classes": list(classes),
            "size": self._size,
            "record": read_json(self.chain.place(CHARGE), _CHARGE, ["record"])["record"],
        }
        with new_folder(self.output) as folder:
            if self.rival.side is None:
                write_tensors(folder / "classifier.safetensors", result)
                write_json(folder / "classifier.json", RIVAL_CLASSIFIER, description)
            else:
                images = enlarged(result, self._size)
                write_shards(images, folder, classes, extra={"rival": description}, grey=self.shards.manifest.grey)
                sheet(self._first_of_each(result), self._size).save(folder / PREVIEW)
            write_rival_statement(folder, description)

    def scores(self) -> Json:
        if self.rival.side is not None:
            options = replace(self.chain.steps.evaluate, size=self._size).keywords()
            return evaluate(self.output, test=self.test.location, train=self.shards.location, **options)
        test = self._test_features
        classes = self.shards.manifest.classes
        head = Head(test.values.shape[1], len(classes))
        head.load_state_dict(read_tensors(self.output / "classifier.safetensors"))
        with torch.no_grad():
            scores = score(head(test.values).softmax(1), class_indices(classes, self.test)[test.labels], classes)
        return scores | {"classifier": "itself", "trained": "on the private images", "size": self._size}

    def _rows(self) -> PrivateRows:
        options = self.chain.steps.embed
        manifest = self.shards.manifest
        if self.rival.side is not None:
            return read_pixels(self.shards, self.rival.side(self._size), options.guarantee().unit)
        values, labels, places = read_features(self.shards, options, manifest.grey, self.chain.ranks.device)
        units = units_of(self.shards, options.guarantee().unit)
        return PrivateRows(values, labels, units[places.numpy()], len(manifest.classes))

    def _release(self, rows: PrivateRows) -> None:
        ledger = self.ledger(write=True)
        steps = self.chain.steps
        guarantee = steps.embed.guarantee()
        warn_custodian(self.shards, guarantee)
        if steps.embed.budget is not None:
            ledger.limit(guarantee, steps.embed.budget)
        charge = self._pending(ledger)
        with holding(Path(f"{ledger.path}.embed.lock"), self.chain.ranks, f"another release for {ledger.path}"):
            if charge is None:
                charge = secrets.token_hex(16)
                write_json(self.chain.place(CHARGE), _CHARGE, {"id": charge})
                ledger.draw(charge, _TRAINING, guarantee, self.spends)
        write_json(self.chain.place(CHARGE), _CHARGE, {"id": charge, "record": ledger.public_record(charge)})
        result = self._train(rows, self.spends, steps.sample.count)
        ledger.draw(charge, _RESULT, guarantee)
        write_tensors(self.chain.place(RESULT), result)

    def _train(self, rows: PrivateRows, spends: list[Spend], count: int) -> Tensors:
        options = self.chain.steps.embed
        device = self.chain.ranks.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seeds.derive(self.name, options.seed))
            mechanism = Mechanism(rows, spends, options.adjacency, device)
            trained = self.rival.train(mechanism)
            if isinstance(trained, Head):
                return {name: tensor.cpu() for name, tensor in trained.state_dict().items()}
            return drawn_images(self.rival, trained, mechanism, count, options.seed)

    def _pending(self, ledger: Ledger) -> str | None:
        """A charge that was paid, and under which no result has left."""
        file = self.chain.place(CHARGE)
        charge = read_json(file, _CHARGE, ["id"])["id"] if file.exists() else None
        return charge if charge and ledger.draws(charge) == 1 else None

    def _first_of_each(self, result: Tensors) -> list[list[np.ndarray]]:
        rows = []
        for label in range(min(PREVIEW_CLASSES, len(self.shards.manifest.classes))):
            places = (result["labels"] == label).nonzero()[:PREVIEW_COLUMNS, 0]
            chosen = {name: tensor[places] for name, tensor in result.items()}
            first = enlarged(chosen, self._size) if len(places) else ()
            rows.append([np.broadcast_to(image, (*image.shape[:2], 3)).copy() for image, _ in first])
        return rows

    @cached_property
    def _test_features(self) -> Rows:
        return read_features(self.test, self.chain.steps.embed, self.shards.manifest.grey, self.chain.ranks.device)

    @property
    def _size(self) -> int:
        return self.chain.steps.embed.size or SIZE

    @property
    def output(self) -> Path:
        return self.chain.place(SYNTHETIC if self.rival.side else CLASSIFIER)
