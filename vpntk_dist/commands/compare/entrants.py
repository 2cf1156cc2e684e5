"""A preset and a rival as `compare` runs them: checked, paid for, made and scored."""

import secrets
import shutil
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import torch

from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands.compare.folder import CHARGE, CLASSIFIER, COST, RESULT
from vpntk_dist.commands.compare.pages import write_rival_statement
from vpntk_dist.commands.compare.rows import SIZE, drawn_images, enlarged, read_features, read_pixels, units_of
from vpntk_dist.commands.evaluate import evaluate
from vpntk_dist.commands.predict import predict
from vpntk_dist.commands.run.chain import RELEASE, SYNTHETIC, Chain
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.locks import holding
from vpntk_dist.common.monitor import quiet
from vpntk_dist.common.registry import RIVALS
from vpntk_dist.common.storage import Json, new_folder, read_json, write_json
from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors
from vpntk_dist.engine.drawing.set_formats import PREVIEW, PREVIEW_CLASSES, PREVIEW_COLUMNS, sheet
from vpntk_dist.engine.releasing.job import Job, homes
from vpntk_dist.evaluation.image_sets import Rows
from vpntk_dist.evaluation.judges import class_indices
from vpntk_dist.evaluation.metrics import score
from vpntk_dist.methods.rivals.dp_sgd import Head
from vpntk_dist.methods.rivals.mechanism import Mechanism, PrivateRows, Rival, calibrate_spends
from vpntk_dist.privacy.accountant import Spend
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.release.recipe import NO_EXTRACTOR
from vpntk_dist.release.release import Release
from vpntk_shards import ShardSet, write_shards

_CHARGE = "charge record"
_REHEARSAL_ROWS = 8
#: A private value is held as a byte and as floats.
_MEMORY_PER_VALUE = 8
#: The most that a tar's headers, its padding and a PNG's frame add to an image's bytes.
_DISK_OVERHEAD = 6000
#: The two rounds of a rival's charge.
_TRAINING = 0
_RESULT = 1


@dataclass(frozen=True)
class Entrant:
    """A preset."""

    name: str
    chain: Chain
    shards: ShardSet
    test: ShardSet
    ledger: Ledger

    @property
    def spends(self) -> list[Spend]:
        return [Spend(self.chain.steps.embed.guarantee().sigma)]

    def is_paid(self) -> bool:
        """`embed` finds an interrupted release by itself, and charges nothing more for it."""
        if self.chain.place(RELEASE).exists():
            return True
        jobs = (folder for home in homes(self.shards) for folder in home.glob(".partial-*"))
        begun = self.chain.place(COST).parent.exists()
        guarantee = self.chain.steps.embed.guarantee()
        return begun and any(Job.paid(folder, self.ledger, guarantee) for folder in jobs)

    def is_made(self) -> bool:
        return self.chain.place(SYNTHETIC).exists()

    def rehearse(self) -> None:
        self.chain.rehearse(self.shards.location, self.test.location)

    def make(self) -> None:
        self.chain.synthesise(self.shards.location)

    def score(self) -> Json:
        scores = self.chain.score(self.shards.location, self.test.location)
        release = self.chain.place(RELEASE)
        if has_classifier(Release.load(release).recipe):
            with tempfile.TemporaryDirectory(dir=self.chain.folder.private) as scratch:
                table = Path(scratch) / "labels.csv"
                extractor = self.chain.steps.fit.extractor
                predicted = predict(
                    release, self.test.location, table, extractor=None if extractor == NO_EXTRACTOR else extractor
                )
            scores["predict_accuracy"] = predicted.accuracy
        return scores


@dataclass(frozen=True)
class RivalEntrant(Entrant):
    """Its charge has two rounds. The first pays for the training, and the second lets its result leave the process.

    So a training that was interrupted has shown nothing, and starts again under the same charge.
    """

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
        return self.is_made() or self.chain.place(RESULT).exists() or self._pending() is not None

    def is_made(self) -> bool:
        return self._output.exists()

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
        with new_folder(self._output) as folder:
            if self.rival.side is None:
                write_tensors(folder / "classifier.safetensors", result)
                write_json(folder / "classifier.json", "rival classifier", description)
            else:
                images = enlarged(result, self._size)
                write_shards(images, folder, classes, extra={"rival": description}, grey=self.shards.manifest.grey)
                sheet(self._first_of_each(result), self._size).save(folder / PREVIEW)
            write_rival_statement(folder, description)

    def score(self) -> Json:
        if self.rival.side is not None:
            options = replace(self.chain.steps.evaluate, size=self._size).keywords()
            return evaluate(self._output, test=self.test.location, train=self.shards.location, **options)
        test = self._test_features
        classes = self.shards.manifest.classes
        head = Head(test.values.shape[1], len(classes))
        head.load_state_dict(read_tensors(self._output / "classifier.safetensors"))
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
        ledger = self.ledger
        steps = self.chain.steps
        guarantee = steps.embed.guarantee()
        charge = self._pending()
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

    def _pending(self) -> str | None:
        """A charge that was paid, and under which no result has left."""
        file = self.chain.place(CHARGE)
        charge = read_json(file, _CHARGE, ["id"])["id"] if file.exists() else None
        return charge if charge and self.ledger.draws(charge) == 1 else None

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
    def _output(self) -> Path:
        return self.chain.place(SYNTHETIC if self.rival.side else CLASSIFIER)
