"""Break each privacy rule and each safety net in a copy of the source, and check that its test fails.

CI runs this file. With arguments, it tries only the faults whose test has one of them in its name.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: The test, the file, its text, and what breaks it.
FAULTS = [
    ("rule_1 and torch-vpntk", "engine/views.py", "return mean_sums(self.", "return 1.001 * mean_sums(self."),
    ("rule_1 and torch-dp-merf", "methods/rivals/embeddings.py", "return mean_sums(", "return 1.001 * mean_sums("),
    ("rule_2_each", "engine/releasing/reader.py", 'len(block["labels"]), size', 'len(block["labels"]) - 1, size'),
    ("rule_2_a_block", "engine/releasing/private_pass.py", "if not (tally.visits == 1).all() or ", "if "),
    ("rule_2_a_person and pearl", "engine/releasing/private_pass.py", 'if unit == "image":', "if True:"),
    ("rule_3_no", "engine/extractors.py", "- self.mean) / self.std", "- images.mean()) / self.std"),
    ("rule_3_an", "engine/releasing/reader.py", 'checks.append(rows["sides"] > 0)', "pass"),
    ("rule_4", "engine/releasing/job.py", "add_noise(t.numpy(),", "add_noise(add_noise(t.numpy(), 1),"),
    ("rule_5_two", "privacy/noise.py", "secrets.randbits(256)", "0"),
    ("rule_5_no", "privacy/noise.py", "np.round(noisy / step) * step", "noisy"),
    ("rule_6_only", "commands/recipes.py", "options.seed, **facts", "shards.manifest.count, **facts"),
    ("rule_6_class", "privacy/custody.py", "classes_declared or options.classes_are_public", "classes"),
    ("rule_7", "engine/releasing/job.py", "self.ledger.draw(self.charge, round, self.guarantee)", "pass"),
    ("rule_8", "privacy/custody.py", "guarantee.delta >= 1 / units", "False"),
]
#: The same for the safe defaults.
DEFAULTS = [
    ("first_release_sets", "privacy/ledger.py", "if not _fits(total, budget):", "if False:"),
    ("same_persons_count and False-20", "privacy/sharing.py", "if not len(pictures.persons) or ", "if True or "),
    ("start_at_once", "privacy/ledger.py", "self._others(shared)\n", "[]\n"),
    ("local_weights", "privacy/public_weights.py", "not (confirmed or is_listed)", "False"),
]
UNFINISHED = [("any_other_option", "commands/embed.py", "if not unfinished:", "if True:")]
#: The same for what guards stored releases and accuracy.
FAULTS += [
    ("after_a_retuning", "release/older.py", '"coefficients": 8.0', '"coefficients": 7.0'),
    ("after_a_retuning", "release/older.py", '"directions": 2.2', '"directions": 2.0'),
    ("after_a_retuning", "methods/images/estimates.py", "tuning = self.tuning", "tuning = rounds.TUNING"),
    ("images_keeps_its_floors", "methods/images/rounds.py", "CLASSIFIER_SHARE = 0.7", "CLASSIFIER_SHARE = 0.05"),
]
#: Where the tests are, if not in `privacy/test_rules.py`.
PLACES = {"after_a_retuning": "stored/test_stored_colour.py", "images_keeps_its_floors": "methods/test_accuracy.py"}
PLACES |= {test: "privacy/test_safe_defaults.py" for test, *_ in DEFAULTS}
PLACES |= {test: "privacy/test_unfinished.py" for test, *_ in UNFINISHED}
FAULTS += DEFAULTS + UNFINISHED


def is_caught(test, file, text, broken):
    with tempfile.TemporaryDirectory() as folder:
        target = Path(shutil.copytree(ROOT / "vpntk_dist", Path(folder) / "vpntk_dist")) / file
        assert text in target.read_text(), f"{file} no longer holds {text!r}"
        target.write_text(target.read_text().replace(text, broken))
        place = ROOT / "tests" / PLACES.get(test, "privacy/test_rules.py")
        command = [sys.executable, "-m", "pytest", "-qx", str(place), "-k", test]
        paths = {"PYTHONPATH": os.pathsep.join([folder, str(ROOT / "kernels"), str(ROOT / "shards")])}
        done = subprocess.run(command, cwd=folder, env=os.environ | paths, capture_output=True)
        return done.returncode == 1 and b"1 failed" in done.stdout


if __name__ == "__main__":
    faults = [fault for fault in FAULTS if any(word in fault[0] for word in sys.argv[1:] or [""])]
    with ThreadPoolExecutor(2) as pool:
        caught = list(pool.map(lambda fault: is_caught(*fault), faults))
    for fault, found in zip(faults, caught, strict=True):
        print(f"{fault[0]}: {'fails, as it should' if found else 'MISSED THE FAULT'}")
    sys.exit(not all(caught))
