"""`workers: auto` on a simulated clock."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.simulation import IMPORT_SECONDS, Case, Simulation

GB = 1024


def cases(name, count, seconds, **more):
    return [Case(f"t.py::{name}[{n}]", seconds, **more) for n in range(count)]


def simulate(tmp_path, suite, **options):
    run = Simulation(tmp_path, suite if isinstance(suite, dict) else {"unit": suite}, **options)
    assert (run.problems, set(run.results.values())) == ([], {"passed"})
    return run


def most_at_once(run):
    return max(len(run.at_once(attempt.start)) for attempt in run.tries)


MIXED = cases("small", 120, 2, gpu_mib=GB) + cases("large", 8, 3, gpu_mib=50 * GB)


def test_small_tests_fill_the_room_beside_large_ones(tmp_path):
    run = simulate(tmp_path, MIXED)
    assert len(run.tries) == len(MIXED)
    assert run.now - IMPORT_SECONDS < 1.1 * 8 * 3


def test_a_first_run_learns_from_siblings(tmp_path):
    run = simulate(tmp_path, MIXED, known=False)
    assert len(run.at_once(IMPORT_SECONDS + 1)) <= 8
    assert sum(attempt.out_of_memory for attempt in run.tries) < 8
    assert run.now - IMPORT_SECONDS < 50


def test_the_longest_test_does_not_start_last(tmp_path):
    run = simulate(tmp_path, [*cases("short", 300, 1), Case("t.py::long", 20)])
    assert run.now - IMPORT_SECONDS < 22


@pytest.mark.parametrize(("limit", "most"), [({"cores": 3}, 3), ({"ram_mib": 40 * GB}, 4), ({}, 14)])
def test_cores_and_ram_bound_the_workers(tmp_path, limit, most):
    assert most_at_once(simulate(tmp_path, cases("t", 100, 5, ram_mib=8 * GB), **limit)) == most


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("seconds", "pays"), [(0.5, False), (60, True)])
def test_a_costly_fixture_is_set_up_again_only_where_that_pays(tmp_path, seconds, pays, known):
    suite = [case for model in (1, 2, 3) for case in cases(f"m{model}", 10, seconds, fixture=model, setup=30)]
    run = simulate(tmp_path, suite, known=known)
    assert (sum(attempt.set_up for attempt in run.tries) > 3) == pays
    assert run.now - IMPORT_SECONDS < (300 if pays else 37)


def test_a_target_without_gpus_runs_where_the_free_ram_is_unknown(tmp_path):
    assert most_at_once(simulate(tmp_path, cases("t", 40, 5), gpus=0, ram_mib=None, cores=4)) == 4


def test_a_worker_that_holds_on_to_memory_is_replaced(tmp_path):
    for known in (True, False):
        run = simulate(tmp_path, cases("hoards", 6, 1, gpu_mib=45 * GB, keeps_memory=True), known=known, cores=1)
        assert len({attempt.worker for attempt in run.tries}) == len(run.tries) == 6


def test_groups_share_a_gpu_and_import_side_by_side(tmp_path):
    run = simulate(tmp_path, {name: cases("t", 20, 1, gpu_mib=GB) for name in "abc"})
    assert run.now < 2 * IMPORT_SECONDS


def test_groups_with_a_set_number_of_workers_do_not_share(tmp_path):
    assert most_at_once(simulate(tmp_path, {name: cases("t", 5, 1) for name in "ab"}, workers=2)) == 2


def test_a_test_that_took_most_of_the_card_runs_alone(tmp_path):
    run = simulate(tmp_path, cases("server", 2, 5, gpu_mib=70 * GB) + cases("small", 30, 1))
    assert [len(run.at_once(t.start + 1)) for t in run.tries if t.case.gpu_mib] == [1, 1]


suites = st.lists(
    st.tuples(
        st.sampled_from([0.01, 0.3, 4]),
        st.sampled_from([0, GB, 20 * GB, 50 * GB, 76 * GB]),
        st.integers(0, 2),
        st.sampled_from([None, None, None, {"exclusive": True}, {"count": 2}]),
        st.booleans(),
    ),
    min_size=1,
    max_size=12,
)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(suites, min_size=1, max_size=3), st.integers(2, 3), st.sampled_from([1, 4, 16]), st.booleans())
def test_any_mixture_ends_green_and_exclusive_tests_meet_no_other(tmp_path, groups, gpus, cores, known):
    def case(n, seconds, memory, fixture, needs, keeps):
        return Case(f"t.py::f{n % 3}[{n}]", seconds, memory, 100, fixture, fixture, needs, keeps)

    named = {f"g{at}": [case(n, *drawn) for n, drawn in enumerate(suite)] for at, suite in enumerate(groups)}
    run = simulate(tmp_path, named, gpus=gpus, cores=cores, known=known, tick=0.25)
    assert len(run.results) == sum(map(len, groups))
    for one, other in itertools.permutations(run.tries, 2):
        if one.case.needs and {*one.gpus} & {*other.gpus}:
            assert one.end <= other.start or other.end <= one.start


def test_tests_that_fit_no_card_are_not_tried_again_and_again(tmp_path):
    run = Simulation(tmp_path, {"unit": cases("huge", 40, 1, gpu_mib=100 * GB)}, known=False)
    assert (set(run.results.values()), len(run.tries) <= 3 * 40) == ({"failed"}, True)


def test_a_file_is_packed_by_its_greatest_ram_though_another_test_takes_more_of_the_gpu(tmp_path):
    def file(n):
        return [Case(f"t{n}.py::a", 5, gpu_mib=GB), Case(f"t{n}.py::b", 5, ram_mib=50 * GB)]

    assert most_at_once(simulate(tmp_path, [case for n in range(8) for case in file(n)], split="file")) == 2


@pytest.mark.parametrize("known", [True, False], ids=["history of warm caches", "no history"])
def test_a_suite_that_compiles_gets_every_core_within_seconds(tmp_path, known):
    run = simulate(tmp_path, cases("t", 600, 0.01, compiles=20), cores=48, ram_mib=500_000, known=known)
    assert len(run.at_once(IMPORT_SECONDS + 3)) == most_at_once(run) == 48


def test_cores_that_stay_idle_while_it_compiles_get_further_workers(tmp_path):
    run = simulate(tmp_path, cases("t", 300, 0.01, compiles=10, core_share=0.6), known=False)
    assert 22 <= most_at_once(run) <= 27  # 16 cores are full at 26.7


@pytest.mark.parametrize(("warm_up", "is_added"), [(0, True), (20, False)])
def test_no_worker_is_added_that_would_still_be_warming_up_at_the_end(tmp_path, warm_up, is_added):
    alike = {"core_share": 0.3, "warm_up": warm_up}
    suite = cases("t", 160, 5, **alike) + cases("t", 190, 1, compiles=4, **alike)[160:]
    assert (len({attempt.worker for attempt in simulate(tmp_path, suite, known=False).tries}) > 16) == is_added


def test_without_history_the_parameters_that_prove_slow_go_first(tmp_path):
    blocks = {**dict.fromkeys("abcdefghijk", 2), "encoder": 20}
    suite = [Case(f"t.py::t[{n}-{block}]", blocks[block]) for n in range(1000, 1008) for block in blocks]
    run = simulate(tmp_path, suite, known=False, cores=4)
    assert run.now - IMPORT_SECONDS < 1.05 * sum(case.seconds for case in suite) / 4


def test_a_suite_that_keeps_the_gpu_busy_gets_no_further_workers(tmp_path):
    assert most_at_once(simulate(tmp_path, cases("t", 100, 20, gpu_share=1), known=False)) == 6
    assert most_at_once(simulate(tmp_path, cases("t", 100, 20, gpu_share=0.01), known=False)) == 16


@pytest.mark.parametrize(
    ("suite", "options", "advice"),
    [
        (cases("t", 30, 2), {"workers": 1}, "`workers: auto`"),
        (cases("t", 30, 2, gpu_share=1), {"workers": 1}, None),
        (cases("t", 3, 1), {"workers": 1}, None),
        (cases("t", 64, 0.1, compiles=20), {"in_ci": True}, "`--cache DIR`"),
        (cases("t", 64, 0.1, compiles=20), {}, None),
        ([*cases("t", 30, 1), Case("t.py::long", 100)], {}, "One test took most"),
        ([*cases("t", 30, 1), Case("t.py::long", 100, gpu_share=1)], {}, None),
        (cases("t", 100, 8, gpu_share=1), {"workers": 1, "in_ci": True}, "`shards: 2`"),
    ],
)
def test_the_change_that_would_save_most_is_named(tmp_path, suite, options, advice):
    spent = simulate(tmp_path, suite, **options).spent
    assert (spent.collection, advice in spent.advice if advice else spent.advice is None) == (IMPORT_SECONDS, True)
