"""What holds for every plan."""

from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.planning import collected as planning
from gpumatrix.planning.estimates import estimate
from gpumatrix.planning.shards import plan_shards

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
splits = st.sampled_from(["test", "class", "file"])
counts = st.integers(1, 6)


@st.composite
def suites(draw, plain=False):
    """Tests, and recorded durations for some of them."""
    names = st.tuples(
        st.sampled_from("abc"), st.sampled_from(["", "TestA::", "TestB::"]), st.integers(0, 2), st.integers(0, 4)
    )
    tests, durations = [], {}
    for file, owner, number, case in draw(st.lists(names, unique=True, max_size=30)):
        function = f"test_{file}.py::{owner}test_{number}"
        together = None if plain else draw(st.sampled_from([None, None, None, "x", "y"]))
        whole = not plain and draw(st.integers(0, 9)) == 0
        tests.append(planning.Test(0, f"{function}[{case}]", function, str(case), whole=whole, together=together))
        if plain or draw(st.booleans()):
            durations[tests[-1].id] = draw(st.floats(0.001, 1000))
    return tests, durations


def planned(tests, durations, split, count):
    return plan_shards(tests, estimate(tests, [durations]), split, count)


@seeded
@given(suites(), splits, counts)
def test_every_test_is_in_exactly_one_shard_in_pytests_order(suite, split, count):
    plan = planned(*suite, split, count)
    shards = [plan.places_in(index) for index in range(1, count + 1)]
    assert sorted(place for shard in shards for place in shard) == list(range(len(suite[0])))
    assert all(shard == sorted(shard) for shard in shards)


@seeded
@given(suites(), splits, counts, st.randoms(use_true_random=False))
def test_the_order_of_collection_changes_nothing(suite, split, count, rng):
    tests, durations = suite
    one, other = (planned(order, durations, split, count) for order in (tests, rng.sample(tests, len(tests))))
    assert dict(zip(one.tests, one.shards, strict=True)) == dict(zip(other.tests, other.shards, strict=True))
    assert (one.digest, one.collection_digest) == (other.digest, other.collection_digest)


@seeded
@given(suites(), splits, counts)
def test_what_belongs_together_is_in_one_shard(suite, split, count):
    plan = planned(*suite, split, count)
    whole = {test.function for test in plan.tests if test.whole}
    shards = defaultdict(set)
    for test, shard in zip(plan.tests, plan.shards, strict=True):
        file, owner, *_ = test.function.split("::")
        in_class = split == "class" and owner.startswith("Test")
        for bond in (
            test.together,
            test.function in whole and test.function,
            split == "file" and file,
            in_class and (file, owner),
        ):
            if bond:
                shards[bond].add(shard)
    assert all(len(found) == 1 for found in shards.values())


@seeded
@given(suites(plain=True), counts)
def test_no_test_could_move_from_the_longest_shard_and_shorten_the_run(suite, count):
    plan = planned(*suite, "test", count)
    times = [[plan.seconds[place] for place in plan.places_in(index)] for index in range(1, count + 1)]
    longest, shortest = max(times, key=sum), min(times, key=sum)
    assert sum(longest) - min(longest, default=0) <= sum(shortest) + 1e-6


def test_durations_cannot_part_shards_whose_ids_go_to_other_values():
    def collected(cases):
        return [
            planning.Test(0, f"t.py::f[o{n}]", "t.py::f", case, family="t.py::f[*]") for n, case in enumerate(cases)
        ]

    durations = {"t.py::f[o0]": 100.0, "t.py::f[o1]": 1.0, "t.py::f[o2]": 1.0}
    assert (
        planned(collected("abc"), durations, "test", 2).digest == planned(collected("cab"), durations, "test", 2).digest
    )
