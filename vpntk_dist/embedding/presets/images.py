"""The default: a teacher that knows where the classes part, and a model of what each looks like."""

from itertools import zip_longest

from vpntk_dist.appearance.plan import appearance_rounds
from vpntk_dist.embedding.recipe import Preset, Round, Setup
from vpntk_dist.teacher.plan import teacher_rounds

TEACHER_SHARE = 0.7


def _rounds(setup: Setup) -> list[Round]:
    both = zip_longest(appearance_rounds(setup, 1 - TEACHER_SHARE), teacher_rounds(setup, TEACHER_SHARE), fillvalue=())
    return [[*appearance, *teacher] for appearance, teacher in both]


PLUGIN = Preset(_rounds, prompt="steered")
