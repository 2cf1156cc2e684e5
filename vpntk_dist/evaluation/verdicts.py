"""A study in seven lines, each with a verdict by a stated rule. They come from real data, and so are private."""

from collections.abc import Sequence
from typing import NamedTuple

from vpntk_dist.classifier.forecast import has_labels
from vpntk_dist.common.storage import Json
from vpntk_dist.evaluation.metrics import of_labels
from vpntk_dist.evaluation.overlap import apart, copies_in
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee
from vpntk_shards import ShardSet, class_columns

GOOD = "good"
WEAK = "weak"
FAILED = "failed"
UNMEASURED = "not measured"
#: The largest ε that is good. Totals are compared with it, and with the budget, to within rounding.
USUAL_EPSILON = 10
_ROUNDING = 1 + 1e-6
#: A synthetic image this near to a real one, on a scale from 0 to 1, is a copy.
COPY_DISTANCE = 0.01
#: The part of real data's lead over guessing that a good judge keeps.
GOOD_SHARE = 0.75
GOOD_RECALL = 0.5
MOST_NAMED = 3
_FINDERS = {"synthetic": "from synthetic data", "classifier": "by the classifier"}

PRIVACY_RULES = {
    "protection": f"By the ε of the least protected image or known person. Good up to {USUAL_EPSILON}, if it is the "
    f"stated ε. Failed above {WEAK_EPSILON}, or if δ is not below 1 in the number of those protected.",
    "total spent": f"All releases from these images or persons. Good up to ε = {USUAL_EPSILON}. Failed above "
    f"{WEAK_EPSILON}, or above the budget.",
    "attacks": "Failed if an attack's 95% interval lies above what ε allows. Weak if it lies above guessing.",
    "copies": f"Failed if a synthetic image is within {COPY_DISTANCE:.0%} of a real one, and no unused image is. Weak "
    "if they lie nearer to the used images than to unused ones, beyond chance.",
}
WORTH_RULES = {
    "synthetic data": "Failed if no better than always naming the commonest class, or if balanced accuracy may be "
    f"chance. Good if it keeps {GOOD_SHARE:.0%} of real data's lead over chance in balanced accuracy.",
    "classifier": "The same rule, for the classifier that the release holds.",
    "classes": f"Failed if a class is found no better than by chance. Weak if under {GOOD_RECALL:.0%}, or untested.",
}
RULES = PRIVACY_RULES | WORTH_RULES


class Line(NamedTuple):
    verdict: str
    finding: str


class Verdict(NamedTuple):
    overall: str
    headline: str
    #: By the topics of `RULES`.
    lines: dict[str, Line]

    def summary(self) -> list[str]:
        return [self.headline, *(f"{line.verdict:>12}  {topic}: {line.finding}" for topic, line in self.lines.items())]


def verdict_on(guarantee: Guarantee, train: ShardSet, totals: Json, scores: Json, balanced: bool = False) -> Verdict:
    """`totals` are the ledger's. What was made `balanced` is not asked to beat the commonest class."""
    evidence = scores["evidence"]
    privacy = [_protection(guarantee, train), _total(totals), _attacks(evidence), _copies(evidence)]
    lines = dict(zip(RULES, privacy + _worth(scores, train.manifest.classes, balanced), strict=True))
    failed = [topic for topic, line in lines.items() if line.verdict == FAILED]
    weak = [topic for topic, line in lines.items() if line.verdict == WEAK]
    if set(failed) & set(PRIVACY_RULES):
        return Verdict(FAILED, f"Do not hand this study over. It failed on: {', '.join(failed)}.", lines)
    if failed:
        return Verdict(FAILED, f"This study is not fit for use. It failed on: {', '.join(failed)}.", lines)
    if weak:
        return Verdict(WEAK, f"Use this study with care. It is weak on: {', '.join(weak)}.", lines)
    if lines["synthetic data"].verdict == UNMEASURED:
        return Verdict(UNMEASURED, "No check of privacy failed, but this study's worth is unknown.", lines)
    return Verdict(GOOD, "This study passed every check that was made.", lines)


def _graded(has_failed: bool, is_weak: bool, finding: str) -> Line:
    return Line(FAILED if has_failed else WEAK if is_weak else GOOD, finding)


def _protection(guarantee: Guarantee, train: ShardSet) -> Line:
    manifest = train.manifest
    copies = copies_in(train)
    by_person = guarantee.unit == "person"
    units = (by_person and manifest.persons) or manifest.count
    weights = {"picture, with its copies,": copies["person_weight" if by_person else "most"]}
    if manifest.persons and not by_person:
        weights["person"] = int(train.person_images().max())
    heaviest = max(weights, key=weights.__getitem__)
    is_group = weights[heaviest] > _ROUNDING
    worst = guarantee.epsilon_of_group(weights[heaviest]) if is_group else guarantee.epsilon
    finding = f"Each of {units:,} {guarantee.unit}s has ε = {guarantee.epsilon:g} at δ = {guarantee.delta:g}."
    if is_group:
        finding += f" One {heaviest} has only ε = {worst:.3g}."
    if not manifest.persons:
        finding += f" Persons are unknown: one with 10 images has ε = {guarantee.epsilon_of_group(10):.3g}."
    return _graded(worst > WEAK_EPSILON or guarantee.delta >= 1 / units, is_group or worst > USUAL_EPSILON, finding)


def _total(totals: Json) -> Line:
    spent = totals["epsilon_overall"]
    budget = totals["budget"]
    releases = "this release" if totals["releases"] == 1 else f"{totals['releases']} releases"
    if spent > totals["epsilon_spent"] * _ROUNDING:
        releases += " and those of other ledgers that share images or persons"
    limit = "No budget is set" if budget is None else f"The budget is {budget:g}"
    finding = f"ε = {spent:.3g} at δ = {totals['ledger_delta']:g}, for {releases}. {limit}."
    most = min(WEAK_EPSILON, budget or WEAK_EPSILON)
    return _graded(spent > most * _ROUNDING, spent > USUAL_EPSILON * _ROUNDING, finding)


def _attacks(evidence: Json) -> Line:
    if evidence["passed"] is None:
        return Line(UNMEASURED, "They need the release's exact images, and others that --test-fraction set aside.")
    best = max(evidence["attacks"].values(), key=lambda attack: (attack["interval"][0], attack["true_positive_rate"]))
    guess = best["false_positive_rate"]
    found = _bounded(best["true_positive_rate"], best["interval"])
    finding = f"The best finds {found} of those used. Guessing finds {guess:.0%}, and ε allows {best['bound']:.1%}."
    return _graded(not evidence["passed"], best["interval"][0] > guess, finding)


def _copies(evidence: Json) -> Line:
    if not (nearest := evidence["nearest"]):
        return Line(UNMEASURED, "No pictures were compared.")
    is_copy = nearest["synthetic"]["least"] < COPY_DISTANCE <= nearest.get("others", {}).get("least", 1)
    leans = "interval" in nearest and nearest["interval"][0] > nearest["by_chance"]
    compared = f"{nearest['synthetic']['images']:,} synthetic images"
    finding = f"{'At least one' if is_copy else 'None'} of {compared} is a copy of a real one."
    return _graded(is_copy, leans, finding + " They lie nearer to the used images than chance explains." * leans)


def _worth(scores: Json, classes: Sequence[str], balanced: bool) -> list[Line]:
    """The lines of `WORTH_RULES`. With `--by`, they go by the label alone, since a site or an age need not show."""
    if not has_labels(classes):
        return [Line(UNMEASURED, "There are no labels to tell apart.")] * len(WORTH_RULES)
    if "synthetic" not in scores:
        return [Line(UNMEASURED, "There are no test images. Run again with --test.")] * len(WORTH_RULES)
    if "intervals" not in scores["synthetic"]:
        return [Line(UNMEASURED, "These scores have no intervals. Remove scores.json, and rerun.")] * len(WORTH_RULES)
    if (overlap := scores["synthetic"].get("overlap")) and overlap["images"] and not overlap["without"]:
        return [Line(UNMEASURED, "Every test image, or its person, is among the training images.")] * len(WORTH_RULES)
    found: Json = {name: apart(scores[name]) for name in ("synthetic", "real", "classifier") if name in scores}
    if columns := class_columns(classes):
        labels = dict(zip(classes, columns["label"], strict=True))
        found = {
            name: of_labels(one["confusion"], labels) if "confusion" in one else one for name, one in found.items()
        }
    real = found.pop("real")
    lines = {name: _against_real(one, real, balanced) for name, one in found.items()}
    return [lines["synthetic"], lines.get("classifier", Line(UNMEASURED, "This preset has none.")), _classes(found)]


def _against_real(found: Json, real: Json, balanced: bool) -> Line:
    tested = sum(recall is not None for recall in found["recall"].values())
    if tested == 1:
        return Line(UNMEASURED, "The test images are all of one class.")
    chance = 1 / tested
    measure = "balanced_accuracy" if balanced else "accuracy"
    floor = chance if balanced else found["majority_floor"]
    score = _bounded(found[measure], found["intervals"][measure])
    name = "Balanced accuracy" if balanced else "Accuracy"
    finding = f"{name} {score}. Guessing gets {floor:.1%}, and real data {real[measure]:.1%}."
    is_weak = found["balanced_accuracy"] - chance < GOOD_SHARE * (real["balanced_accuracy"] - chance)
    if is_weak and not balanced:
        finding += f" Balanced: {found['balanced_accuracy']:.1%} against {real['balanced_accuracy']:.1%}."
    return _graded(found[measure] <= floor or found["intervals"]["balanced_accuracy"][0] <= chance, is_weak, finding)


def _classes(found: dict[str, Json]) -> Line:
    """Each class goes by the lower of its recalls."""
    recalls = found["synthetic"]["recall"]
    chance = 1 / len(recalls)
    tested = [name for name in recalls if recalls[name] is not None]
    ranked = sorted(min((one["recall"][name], _FINDERS[by], name) for by, one in found.items()) for name in tested)
    poor = sum(recall < GOOD_RECALL or recall <= chance for recall, _, _ in ranked)
    told = [f"“{name}” is found in {recall:.0%} of its images {finder}" for recall, finder, name in ranked]
    faults = told[:poor] + [f"“{name}” has no test image" for name in recalls if name not in tested]
    more = f", and {len(faults) - MOST_NAMED} more" * (len(faults) > MOST_NAMED)
    finding = f"{'; '.join(faults[:MOST_NAMED])}{more}." if faults else f"At worst, {told[0]}."
    return _graded(ranked[0][0] <= chance, bool(faults), finding)


def _bounded(share: float, interval: Sequence[float]) -> str:
    return f"{share:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
