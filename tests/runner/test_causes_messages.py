"""Every message gets its labelled cause. See data/causes/SOURCE."""

import json
import re
from pathlib import Path

import pytest

from gpumatrix.causes.classify import Causes
from gpumatrix.causes.patterns import built_in
from support.messages import explanations

DATA = Path(__file__).parent / "data" / "causes"
MESSAGES = {
    f"{path.stem}-{number}": json.loads(line)
    for path in sorted(DATA.glob("*.jsonl"))
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
}


@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
def test_message_gets_its_cause(message):
    for explanation in explanations(message):
        cause = explanation.cause if explanation else None
        if message["cause"] == "none":
            assert not Causes().is_transient(cause)
            assert explanation is None
        else:
            assert cause == message["cause"]
            assert explanation.evidence in f"{message['text']}\n{message.get('output', '')}"
            assert len(explanation.evidence.splitlines()) == 1


def test_every_pattern_has_a_message_of_its_cause():
    unreached = []
    for rule in built_in().rules:
        texts = [message["text"].lower() for message in MESSAGES.values() if message["cause"] == rule.cause]
        for source in rule.match.sources:
            if not any(re.search(source, text, re.MULTILINE) for text in texts):
                unreached.append(source)
    assert unreached == []


def test_the_messages_cover_every_cause_that_text_can_show():
    assert {message["cause"] for message in MESSAGES.values()} == {
        *("cuda-oom", "wrong-arch", "driver", "cuda-fault", "nccl", "shm", "network", "auth"),
        *("port-in-use", "disk-full", "gpu-lost", "host-oom", "none"),
    }


def test_a_test_that_times_out_while_it_retries_gets_the_cause_of_what_it_retries(project):
    project.matrix(timeout=1, retries=0)
    project.suite("""
        def retry(): print("HTTP Error 502 thrown while requesting GET https://example.org/a\\\\nRetrying in 2s")
        def test_waits(): retry(); time.sleep(1000)
        def test_recovers_and_crashes(): retry(); os.abort()
    """)
    causes = {name: result["cause"] for name, result in project.run().results.items()}
    assert causes == {"test_waits": "network", "test_recovers_and_crashes": None}
