import pytest
from dp_accounting import NeighboringRelation
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

from vpntk_dist.privacy.accountant import Spend, calibrate, total_epsilon
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee

RELATIONS = {"replace": NeighboringRelation.REPLACE_ONE, "add-remove": NeighboringRelation.ADD_OR_REMOVE_ONE}


def oracle(spends, delta, adjacency):
    first, *rest = (
        from_gaussian_mechanism(
            spend.sigma * SENSITIVITY[adjacency],
            sampling_prob=spend.rate,
            neighboring_relation=RELATIONS[adjacency],
            value_discretization_interval=1e-3,
        ).self_compose(spend.steps)
        for spend in spends
    )
    for other in rest:
        first = first.compose(other)
    return first.get_epsilon_for_delta(delta)


@pytest.mark.parametrize("adjacency", RELATIONS)
@pytest.mark.parametrize("spends", [[Spend(0.6, 0.02, 100)], [Spend(1, 0.5), Spend(2, 0.05, 30), Spend(5)]])
def test_the_bound_lies_just_above_another_accountants(spends, adjacency):
    expected = oracle(spends, 1e-5, adjacency)
    assert expected <= total_epsilon(spends, 1e-5, adjacency) <= 1.025 * expected


@pytest.mark.parametrize(("guarantee", "rate"), [(Guarantee(1), 0.05), (Guarantee(10, adjacency="add-remove"), 1)])
def test_calibration_spends_the_whole_guarantee_and_no_more(guarantee, rate):
    count = Spend(10 * guarantee.sigma)
    spent = oracle([count, calibrate(guarantee, rate, 40, [count])], guarantee.delta, guarantee.adjacency)
    assert 0.96 * guarantee.epsilon <= spent <= 1.001 * guarantee.epsilon


def test_there_is_still_a_bound_where_the_numerical_one_ends():
    sampled = Spend(1, 0.1, 50)
    expected = oracle([sampled], 1e-12, "replace")
    assert expected <= total_epsilon([sampled], 1e-12, "replace") <= 1.2 * expected
    assert 1e6 <= total_epsilon([sampled, Spend(Guarantee(1e6).sigma)], 1e-5, "replace") <= 1.2e6
