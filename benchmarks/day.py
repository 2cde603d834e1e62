"""A seeded day of four users on eight GPUs, in a minute: what each house rule wastes and costs.

Each user holds two GPUs, works in them now and then, and queues jobs for the machine besides.
"""

import random
import statistics
import threading
import time

from benchmarks.rig import machine
from tests.support import GIB

USERS = range(60001, 60005)
DAY_SECONDS, RULE_SECONDS, SETTLE_SECONDS = 60, 6, 0.5
RULES = {
    "no rule": "",
    **{key: f'{key} = "{RULE_SECONDS}s"' for key in ("idle-timeout", "give-way")},
}

_SETTLE = ("--settle", SETTLE_SECONDS)
# A hold looks at the queue every 1.5 s, counts whole seconds, and then frees and unclaims.
_REACTION_SECONDS = 3


class Day:
    def __init__(self, box, seed):
        self._box, self._rng, self._began = box, random.Random(seed), time.monotonic()
        self._waiting = {}  # for how long each job for the machine has, beside an idle GPU
        self.owners_waits, self.exit_codes, self.lost, self.wasted_seconds = [], [], 0, 0

    def live(self):
        for user in USERS:
            self._hold(user)
        self._began, rng = time.monotonic(), self._rng
        errands = [(rng.uniform(15, 45), self._come_back, user) for user in USERS]
        errands += [(rng.uniform(2, 40), self._queue_a_job, rng.choice(USERS)) for _ in range(10)]
        threads = [threading.Timer(at, errand, [user]) for at, errand, user in errands]
        for thread in threads:
            thread.start()
        self._watch()
        for thread in threads:
            thread.join()

    def _hold(self, user):
        options = ["--count", "2", "--vram", "60GiB", "--name", "exp", "--wait", *_SETTLE]
        assert self._box.start("start", *options, user=user).code == 0

    def _job(self, *options, user):
        work = self._box.job_argv(gib=40, duty=0.5, seconds=4)
        return self._box.start("run", "--wait", *options, *work, user=user)

    def _queue_a_job(self, user):
        self._waiting[self._job(*_SETTLE, user=user)] = 0

    def _come_back(self, user):
        began = time.monotonic()
        job = self._job("--hold", "exp", user=user)
        while job.alive and "started" not in job.out:
            time.sleep(0.02)
        if "started" not in job.out:  # the hold has gone, with the owner's place
            self.lost += 1
            self._hold(user)
            job = self._job("--hold", "exp", user=user).says("started")
        self.owners_waits.append(time.monotonic() - began)
        self.exit_codes.append(job.code)

    def _watch(self):
        looked_at = time.monotonic()
        while (now := time.monotonic()) < self._began + DAY_SECONDS:
            idle = sum(not _is_at_work(gpu) for gpu in self._box.machine.report()["gpus"])
            waiters = [job for job in list(self._waiting) if job.alive and not job.out]
            self.wasted_seconds += min(idle, len(waiters)) * (now - looked_at)
            for job in waiters[:idle]:
                self._waiting[job] += now - looked_at
            looked_at = now
            time.sleep(0.05)

    @property
    def longest_wait_beside_an_idle_gpu(self):
        return max(self._waiting.values())


def _is_at_work(gpu):
    return any(30 * GIB < each["bytes"] < 50 * GIB for each in gpu["processes"])


def house_rules():
    for rule, line in RULES.items():
        with machine(8) as box:
            (limits := box.folder / "limits.toml").write_text(line)
            box.env["KEEP_GPU_LIMITS"] = str(limits)
            (day := Day(box, seed=1)).live()
        gives_way = rule == "give-way"
        yield (
            f"{rule}: GPU time that was idle while a job waited for it (s)",
            day.wasted_seconds,
            None,
        )
        yield (
            f"{rule}: a job's longest wait beside an idle GPU (s)",
            day.longest_wait_beside_an_idle_gpu,
            RULE_SECONDS + SETTLE_SECONDS + _REACTION_SECONDS if gives_way else None,
        )
        yield f"{rule}: a returning owner's wait, mean (s)", statistics.mean(day.owners_waits), None
        yield f"{rule}: the longest (s)", max(day.owners_waits), None
        yield f"{rule}: owners who had lost their hold, of 4", day.lost, 0 if gives_way else None
        yield f"{rule}: owners' jobs that did not complete", len(USERS) - day.exit_codes.count(0), 0


ALL = [house_rules]
