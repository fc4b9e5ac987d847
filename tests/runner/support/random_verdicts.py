"""Random verdicts with every kind of result, in which a test is mostly on several targets."""

from collections import Counter
from dataclasses import replace

from gpumatrix.events.types import Outcome, Reused
from gpumatrix.verdict.model import Finding, FindingKind, WaiverUse
from support.baselines import nights
from support.verdicts import attempt, cell, result, verdict

OUT_OF_MEMORY = {"cause": "cuda-oom", "message": "out of memory"}
RESET = {"cause": "network", "message": "reset"}
FAILURES = [("failed", "cuda-oom"), ("failed", None), ("crashed", "cuda-fault"), ("timeout", None)]
WAIVERS = ("too old", "too small")
KINDS = {
    "passed": lambda chance: {"duration": chance.choice([1, 9]), "peak_memory_mib": None},
    "passed alone": lambda chance: {
        "attempts": (
            attempt(crowded=True, **OUT_OF_MEMORY),
            attempt("passed", peak_memory_mib=(mib := chance.choice([900, 9000]))),
        ),
        "peak_memory_mib": mib,
    },
    "passed earlier": lambda chance: {"reused": Reused("old", 1.0)},
    "skipped earlier": lambda chance: {"reused": Reused("old", 1.0), "message": "no"},
    "skipped": lambda chance: {"message": "no"},
    "xfailed": lambda chance: {},
    "flaky": lambda chance: {"attempts": (attempt(**RESET), attempt("passed")), **RESET},
    "waived": lambda chance: {"waiver": chance.choice(WAIVERS), **OUT_OF_MEMORY},
    "missing": lambda chance: {"message": "lost"},
}


def random_verdict(chance, folder):
    """Half of them have a baseline. They have few enough kinds of failure that no summary leaves one out."""
    targets = chance.sample(["ada", "hopper", "blackwell", "cpu"], chance.randint(1, 4))
    groups = ["kernels", "models"][: chance.randint(1, 2)]
    tests = [(chance.choice([None, None, "fp8"]), f"t{n % 3}.py::test_{n // 2}") for n in range(chance.randint(1, 14))]
    failures = chance.sample(FAILURES, chance.choice([0, 1, 3, 3]))
    kinds = chance.sample(sorted(KINDS), chance.randint(1, len(KINDS)))

    def one(test, **where):
        if test.endswith("_5") and where["target"] == "ada":
            return result(test, "unfit", **where)
        if failures and chance.random() < 0.35:
            outcome, cause = chance.choice(failures)
            return result(test, outcome, cause=cause, message=f"Error: {chance.randrange(3)} wrong", **where)
        kind = chance.choice(kinds)
        return result(test, kind.split()[0], **KINDS[kind](chance), **where)

    def night():
        results, absent = [], []
        for where in ({"target": target, "group": group} for target in targets for group in groups):
            if chance.random() < 0.15:
                absent.append(cell(*where.values(), "unavailable", "no such GPU"))
                continue
            broken = "t0.py" if failures and chance.random() < 0.3 else None
            if broken:
                results.append(result(broken, "failed", cause="collection", message="ImportError", **where))
            for entry, test in tests:
                if (entry or test.partition("::")[0] != broken) and chance.random() < 0.95:
                    results.append(one(test, entry=entry, **where))
        waived = Counter(each.waiver for each in results)
        waivers = tuple(WaiverUse("*", reason, None, (), (), waived[reason], False) for reason in WAIVERS)
        audit = tuple(Finding(FindingKind.LEAK, test, "left") for _, test in tests[: chance.randrange(4)])
        made = verdict(results, absent, waivers=waivers, audit=audit)
        return replace(made, cells=tuple(_completed(each, results) for each in made.cells))

    return nights(folder, *(night() for _ in range(chance.choice([1, 1, 2, 3]))))


def _completed(judged, results):
    reused = Counter(each.outcome for each in results if each.reused and (each.target, each.group) == judged.key)
    return replace(judged, reused=reused, reason="lost" if Outcome.MISSING in judged.counts else judged.reason)
