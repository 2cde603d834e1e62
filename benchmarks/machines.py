"""`status --hosts` over real ssh. Each figure comes with its limit.

Twenty real machines answer on twenty machines' cores. Here they would share this one's. So for
the twenty, each login waits for as long as a real answer took, and then replays that answer.
"""

import statistics
import timeit
from contextlib import closing

from keep_gpu.ssh.connection import MARK
from keep_gpu.ssh.login import TIMEOUT_SECONDS
from tests.lab.lab import Lab
from tests.support import KEEP_GPU

HOSTS = 20


def _status_seconds(lab, answering, repeats=5):
    def ask():
        hosts = lab.laptop.run("status", "--hosts", "all", "--json").json["hosts"]
        assert sum(each["error"] is None for each in hosts) == answering, hosts

    return statistics.median(timeit.repeat(ask, number=1, repeat=repeats))


def _record_an_answer(lab):
    """Returns how long it took."""
    (question := lab.folder / "question").write_text('{"op": "status"}\n')

    def ask():
        with question.open() as stdin:
            peer = lab.gpu1.spawn(*KEEP_GPU, "peer", stdin=stdin)
        assert (peer.code, peer.out.count(MARK)) == (0, 2), peer.err
        (lab.home / "answer").write_text(peer.out.replace('"machine_id"', '"_"'))

    return statistics.median(timeit.repeat(ask, number=1, repeat=5))


def status():
    with closing(Lab(gpus=8)) as lab:
        lab.gpu1.run("start", "--count", "4")
        yield "status of 3 machines with 8 GPUs each (s)", _status_seconds(lab, 3), None
        seconds = _record_an_answer(lab)
        yield "one machine's answer, without ssh (s)", seconds, None
        lab.install("replay", f"sleep {seconds}; cat ~/answer; cat >/dev/null")
        for number in range(HOSTS):
            lab.name(f"box{number}", f"10.0.{3 if number < 2 else number % 2 + 1}.2")
        lab.list_hosts(*(f"box{number} ~/replay" for number in range(HOSTS)))
        yield f"status of {HOSTS} hosts, with replayed answers (s)", _status_seconds(lab, HOSTS), 2
        lab.link("gpu3", up=False)
        seconds = _status_seconds(lab, HOSTS - 2, repeats=1)
        yield "the same, with two of them silent (s)", seconds, TIMEOUT_SECONDS + 1


ALL = [status]
