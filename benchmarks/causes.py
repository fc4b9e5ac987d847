"""Scores the causes against labelled failure messages: python benchmarks/causes.py FILE.jsonl...

Each line holds `cause` ("none" for an ordinary failure), `text`, and perhaps `output` and `source`.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "runner"))

from gpumatrix.causes.classify import Causes
from support.messages import explanations


def main(files: list[str]) -> None:
    messages = [json.loads(line) for file in files for line in Path(file).read_text(encoding="utf-8").splitlines()]
    if not messages:
        sys.exit(__doc__)
    wrong = retried = 0
    for message in messages:
        found = {explanation.cause if explanation else "none" for explanation in explanations(message)}
        if found != {message["cause"]}:
            wrong += 1
            retried += message["cause"] == "none" and any(map(Causes().is_transient, found))
            print(f"{message['cause']}, not {', '.join(sorted(found))}: {message['text'][:200]!r}")
    right, ordinary = len(messages) - wrong, sum(message["cause"] == "none" for message in messages)
    print(f"{right} of {len(messages)} right ({right / len(messages):.1%}); {retried} of {ordinary} ordinary retried")


if __name__ == "__main__":
    main(sys.argv[1:])
