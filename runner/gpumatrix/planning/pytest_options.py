"""Every option of pytest and xdist, with what becomes of it on gpumatrix's command line.

The host may have no pytest, so this cannot ask its parser. A test holds these lists against it.
"""

from __future__ import annotations

from typing import NamedTuple

# A name that ends in = takes a value.

# These say only what is shown, and where it is written. agent/worker/display.py passes on those that the host obeys.
_SHOW = """
    -v --verbose -q --quiet --verbosity= -r= --report-chars= --no-fold-skipped --force-short-summary --no-header
    --no-summary --tb= -l --showlocals --no-showlocals --full-trace --fulltrace --xfail-tb --show-capture= --color=
    --durations= --durations-min= --disable-warnings --disable-pytest-warnings -s --capture= --junitxml= --junit-xml=
    --log-cli-level= --log-cli-format= --log-cli-date-format=
    --log-file= --log-file-mode= --log-file-level= --log-file-format= --log-file-date-format=
"""
# cli/pytest_arguments.py takes these out, since they must hold across groups and workers.
_CHOOSE = "-k= -m= -x --exitfirst --maxfail= --lf --last-failed --lfnf= --last-failed-no-failures="
# pytest obeys these itself, in each process.
_PASS_ON = """
    --deselect= --ignore= --ignore-glob= --pyargs --keep-duplicates --keepduplicates --collect-in-virtualenv
    --continue-on-collection-errors --import-mode= --confcutdir= --noconftest -c= --config-file= --rootdir= -o=
    --override-ini= -p= --disable-plugin-autoload --strict --strict-config --strict-markers --runxfail --assert=
    -W= --pythonwarnings= --max-warnings= --pdb --pdbcls= --trace
    --doctest-modules --doctest-report= --doctest-glob= --doctest-ignore-import-errors --doctest-continue-on-failure
    --log-level= --log-format= --log-date-format= --log-auto-indent= --log-disable=
"""
_IN_A_SHELL = "ask pytest itself, with `gpumatrix shell -- python -m pytest {}`"
_REFUSED = {
    "--co --collect-only --collectonly": "`gpumatrix plan` counts the tests, and `gpumatrix plan --json` lists them",
    "-h --help -V --version --markers --fixtures --funcargs --fixtures-per-test --cache-show=": _IN_A_SHELL,
    "--setup-only --setuponly --setup-show --setupshow --setup-plan --setupplan": _IN_A_SHELL,
    "--trace-config --traceconfig --debug=": _IN_A_SHELL,
    "--ff --failed-first": "run the failures with --lf, and then the rest without it",
    "--nf --new-first": "name the new files, or use --changed-since",
    "--sw --stepwise --sw-skip --stepwise-skip --sw-reset --stepwise-reset": "use -x, and from then on `--failed -x`",
    "--cache-clear": "all workers share pytest's cache, so delete .pytest_cache before the run",
    "--basetemp=": "each worker has its own; a test can keep files in the folder $GPUMATRIX_ARTIFACTS",
    "--code-highlight=": "source lines are never highlighted, so leave it out",
    "--pastebin=": "share report.html or report.md from the output folder",
    "--junit-prefix= --junitprefix=": "each class name already starts with its target and group, so leave it out",
    "-n= --numprocesses= --maxprocesses= -d --ramp= --maxschedchunk=": "use --workers",
    "--dist= --loadscope-reorder --no-loadscope-reorder": "use --workers, and `split` in the group",
    "--tx= --px= --rsyncdir= --rsyncignore=": "use --shard for several machines, or `gpumatrix submit` on Slurm",
    "--max-worker-restart=": "a crashed worker is always replaced; use --maxfail to stop sooner",
    "--testrunuid=": "each run makes its own `testrun_uid`; give the tests a name of yours with --env",
    "-f --looponfail": "use --watch",
}


class PytestOption(NamedTuple):
    takes_value: bool
    only_shows: bool = False
    instead: str | None = None  # what to use in its place, if it is refused


def _options(names: str, *, only_shows: bool = False, instead: str | None = None) -> dict[str, PytestOption]:
    return {name.rstrip("="): PytestOption(name.endswith("="), only_shows, instead) for name in names.split()}


OPTIONS = {
    **_options(_SHOW, only_shows=True),
    **_options(_CHOOSE + _PASS_ON),
    **{name: option for names, why in _REFUSED.items() for name, option in _options(names, instead=why).items()},
}
