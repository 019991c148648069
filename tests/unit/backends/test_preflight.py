import pytest

from latebloom.backends.ray.autoscaling import Limits, limits_in
from latebloom.backends.ray.preflight import capacity_of
from latebloom.config.sweep import Resources
from latebloom.errors import InputError

HEAD = [({"CPU": 0}, 1)]


def scaling(most, **kinds):
    types = {"head": {"resources": {"CPU": 0}}, **kinds}
    return limits_in({"max_workers": most, "head_node_type": "head", "available_node_types": types})


@pytest.mark.parametrize(
    ("nodes", "asked", "trials"),
    [
        ([({"CPU": 16, "GPU": 2}, 1)], {"gpus": 0.25}, 8),
        ([({"CPU": 16, "GPU": 2}, 1)], {"gpus": 0.4}, 4),  # not 5: a trial cannot straddle two GPUs
        ([({"CPU": 16, "GPU": 1}, 1)], {"gpus": 0.1}, 10),
        ([({"CPU": 4, "GPU": 2}, 1)], {"gpus": 0.1}, 4),  # CPUs run out first
        ([({"CPU": 1}, 1)], {"cpus": 0.1}, 10),
        ([({"CPU": 3}, 2)], {"cpus": 2}, 2),  # not 3: nor can it straddle two nodes
        ([({"CPU": 64}, 1), ({"CPU": 8, "GPU": 1}, 5)], {"workers": 2, "gpus": 1}, 2),
    ],
)
def test_concurrency_follows_from_the_resources(nodes, asked, trials):
    assert capacity_of(nodes, None, Resources(**asked)) == trials


def test_a_worker_wider_than_any_node_is_refused():
    with pytest.raises(InputError, match=r"it has 6 CPUs .* no node has more than 3 CPUs\. Lower resources"):
        capacity_of([({"CPU": 3}, 2)], None, Resources(cpus=4))


def test_the_limit_on_all_workers_is_spent_on_the_kinds_that_hold_most():
    small = {"resources": {"CPU": 8, "GPU": 1}, "max_workers": 10}
    large = {"resources": {"CPU": 32, "GPU": 4}, "max_workers": 1}
    limits = scaling(3, small=small, large=large)
    assert capacity_of(HEAD, limits, Resources(gpus=1)) == 4 + 1 + 1
    with pytest.raises(
        InputError, match=r"can hold 6 at most: it has 48 CPUs and 6 GPUs, fully scaled up.*max_workers"
    ):
        capacity_of(HEAD, limits, Resources(workers=7, gpus=1))


def test_nodes_that_joined_by_hand_count_beyond_the_autoscalers_limit():
    assert capacity_of([({"CPU": 2}, 5)], scaling(1, cpu={"resources": {"CPU": 2}}), Resources()) == 10


@pytest.mark.parametrize("limits", [Limits([], None), scaling(2, undescribed={"resources": {}})])
def test_nothing_is_refused_when_the_autoscalers_limits_are_unknown(limits):
    assert capacity_of(HEAD, limits, Resources(workers=8, gpus=1)) > 1
