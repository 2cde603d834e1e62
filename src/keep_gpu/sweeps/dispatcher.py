"""The one process that looks after a user's spool on this machine.

It keeps a runner waiting for the first job of each line, so that to holds and to the machine's
queue a sweep is one ordinary request at a time. All that it knows is in the spool, so it may be
killed at any moment. It ends when the spool is empty.
"""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotObtainedError, SettingsError
from keep_gpu.hold.background import Started, await_start
from keep_gpu.jobs.checks import is_ending
from keep_gpu.machine import dispatchers, holds, presence, registration, spool
from keep_gpu.machine.holds import not_for_a_job
from keep_gpu.machine.ipc import protocol
from keep_gpu.machine.ipc.protocol import Accepted, Message
from keep_gpu.machine.ipc.server import Server
from keep_gpu.machine.ipc.sockets import Peer
from keep_gpu.machine.spool import Stage
from keep_gpu.reports import history, outcomes
from keep_gpu.status import HoldStatus, how_it_ended
from keep_gpu.sweeps.entry import Entry, line_of, read_entry, read_surroundings
from keep_gpu.sweeps.lines import Lines
from keep_gpu.sweeps.submission import discard
from keep_gpu.sweeps.tally import Tally
from keep_gpu.system import detach
from keep_gpu.system.best_effort import best_effort, in_thread
from keep_gpu.system.mailbox import Mailbox
from keep_gpu.system.processes import user_name
from keep_gpu.system.text import plural
from keep_gpu.units import format_duration

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1  # for runners that were killed. The others say when they start and end
_LINGER_SECONDS = 1  # for the submission that has started us
_MOST_RUNNERS = 8  # for one job. With the pauses between them, they outlast an upgrade


def main(task: None, send: detach.Send) -> None:
    os.chdir("/")  # so as to keep nobody's folder in use
    presence.announce()
    while True:
        dispatcher = Dispatcher()
        try:
            dispatcher.listen()
        except SettingsError:  # another one was quicker
            return
        finally:
            send("ready")
        dispatcher.serve()
        if not spool.ids(Stage.WAITING):
            return


@dataclass
class _Runner:
    """The latest that was started for a job."""

    verdict: Future[Started]  # done once it has a place or has started the job, or has left
    attempt: int
    retry_at: float


class Dispatcher:
    def __init__(self) -> None:
        self._lines, self._tally = Lines(), Tally()
        self._runners: dict[str, _Runner] = {}
        self._submitters: dict[str, tuple[Future[Accepted], list[str]]] = {}  # with their warnings
        self._settling: list[Future[None]] = []
        self._work: Mailbox[Callable[[], object]] = Mailbox()  # for our own thread alone
        self._backlogs: dict[HoldStatus, int] = {}  # as each hold was last told
        self._server = Server(self._respond)

    def listen(self) -> None:
        for job_id in spool.ids(Stage.WAITING, Stage.TAKEN):
            self._load(job_id)
        registration.register(self._server, dispatchers.own_name(), dispatchers.FOLDER)

    def _load(self, job_id: str) -> None:
        for stage in (Stage.WAITING, Stage.TAKEN):  # in the order in which it may move meanwhile
            try:
                entry = read_entry(job_id, stage)
            except FileNotFoundError:
                continue
            except ValueError as error:  # its record then reads as lost
                log.warning("dropping %s, whose entry is damaged: %s", job_id, error)
                spool.path(job_id, stage).unlink()
                return
            self._tally.add(entry)
            if stage is Stage.WAITING:
                self._lines.add(entry)
            return

    def serve(self) -> None:
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < _LINGER_SECONDS:
            with best_effort("looking after the spool"):
                self._look()
            work = self._work.get(min(_LOOK_SECONDS, self._lines.next_timeout() - time.monotonic()))
            while work:
                with best_effort("answering a request"):
                    work()
                work = self._work.get(0)
            if self._tally or self._submitters or self._backlogs:
                busy_at = time.monotonic()
        self._server.close()
        self._tally.close()

    # Requests, on the server's thread

    def _respond(self, peer: Peer, message: Message) -> Any:
        match request := protocol.read_request(message):
            case protocol.ListWaiting(after, known_version):
                return self._lines.page(after, known_version)
            case protocol.GetStatus():
                return self._lines.status_of(request.job)
            case _ if peer.uid not in (0, os.geteuid()):
                raise holds.not_yours(self._lines.status_of(request.job))
            case protocol.Submit(job_id):
                return self._later(lambda reply: self._accept(job_id, reply))
            case protocol.Wake():
                return self._later(lambda reply: reply.set_result(None))
            case protocol.Settle():
                return self._later(self._settling.append)
            case protocol.Stop():
                return self._later(lambda reply: self._cancel(peer, request, reply))
        raise not_for_a_job(self._lines.status_of(request.job).name, request)

    def _later(self, work: Callable[[Future[Any]], None]) -> Future[Any]:
        reply: Future[Any] = Future()
        reply.set_running_or_notify_cancel()

        def run() -> None:
            try:
                work(reply)
            except Exception as error:
                reply.set_exception(error)

        self._work.put(run)
        return reply

    def _accept(self, job_id: str, reply: Future[Accepted]) -> None:
        if not spool.path(job_id, Stage.NEW).exists():  # an earlier dispatcher has accepted it
            if not (record := history.load(job_id)):
                raise KeepGPUError("the job has gone from the spool")
            status = HoldStatus(name=record.name, id=job_id, uid=os.geteuid())
            reply.set_result(Accepted(status, f"{record.name} is submitted."))
            return
        entry = read_entry(job_id, Stage.NEW)
        self._check_room(entry)
        try:
            history.store(job_id, entry.record)
        except OSError as error:
            raise SettingsError(f"cannot store the job's record: {error.strerror}") from None
        if not spool.move(job_id, Stage.NEW, Stage.WAITING):
            discard(job_id)
            raise KeepGPUError("the job was withdrawn")
        self._tally.add(entry)
        if self._lines.add(entry):
            reply.set_result(self._queued(entry))
        else:  # only its runner can tell whether it is refused
            self._submitters[job_id] = reply, []

    def _queued(self, entry: Entry) -> Accepted:
        status, length = self._lines.status_of(entry.id), self._lines.length_of(entry.line)
        if entry.hold:
            return Accepted(status, status.queued_words(length))
        return Accepted(
            status, f"{status.name} is queued, behind {plural(length - 1, 'job')} of yours."
        )

    def _check_room(self, entry: Entry) -> None:
        name = entry.record.name
        if len(self._lines) >= protocol.MOST_WAITING:
            raise NotObtainedError(
                f"you have {len(self._lines):,} jobs waiting, which is the most; submit more later"
            )
        if self._lines.has_name(name) or registration.is_registered(name):
            raise registration.name_is_taken(name)
        if not entry.record.options.get("wait") and self._lines.length_of(entry.line):
            raise NotObtainedError("other jobs of yours are ahead of it; queue for it with --wait")

    def _cancel(self, peer: Peer, request: protocol.Stop, reply: Future[protocol.Stopped]) -> None:
        job_id = request.job or ""
        if entry := self._lines.get(job_id):
            cause = outcomes.BY_NAME if request.by_name else outcomes.BY_STOP_ALL
            self._drop(entry, request.words(user_name(peer.uid)), "cancelled", 143, cause)
            self._tell_holds()  # as the caller may stop the hold next, and say what that leaves

        def stop_its_runner() -> protocol.Stopped:
            """It may have been started since the caller looked, and may even have the job."""
            if runner:
                runner.verdict.exception()
            with suppress(HoldEndedError):
                hold = holds.find(_as_listed(job_id), spooled=False).answering()
                if request.by_name or not hold.status.is_lent:
                    hold.ask(replace(request, job=None), protocol.Stopped)
            return protocol.Stopped()

        runner = self._runners.get(job_id)
        if runner or not entry or spool.mark_of(job_id) in spool.marks_with_runners():
            _pass_on(in_thread(stop_its_runner), reply)
        else:
            reply.set_result(protocol.Stopped())

    # The round

    def _look(self) -> None:
        for job_id in list(self._submitters):
            self._answer_submitter(job_id)
        for entry in self._lines.timed_out(time.monotonic()):
            waited = format_duration(entry.record.options["wait_timeout"])
            self._drop(entry, f"gave up after waiting {waited}")
            in_thread(functools.partial(_dismiss, entry.id))
        alive = spool.marks_with_runners()
        for entry in self._heads():
            if spool.mark_of(entry.id) not in alive:
                self._restart(entry)
        self._tell_holds()
        for job_id in self._runners.keys() - self._lines.ids() - self._submitters.keys():
            if self._runners[job_id].verdict.done():
                del self._runners[job_id]
        self._tally.update(self._lines, alive=spool.marks_with_runners())
        if self._settling and not any(map(_why_it_has_ended, self._lines.count_by_hold())):
            while self._settling:
                self._settling.pop().set_result(None)

    def _heads(self) -> Iterator[Entry]:
        """The first job of each line, once those that runners have taken are out of the way."""
        for line in self._lines.names():
            while (entry := self._lines.first(line)) and not spool.path(
                entry.id, Stage.WAITING
            ).exists():
                self._lines.remove(entry)
            if entry:
                yield entry

    def _answer_submitter(self, job_id: str) -> None:
        runner, entry = self._runners.get(job_id), self._lines.get(job_id)
        is_first = entry is not None and self._lines.first(entry.line) is entry
        if (runner and not runner.verdict.done()) or (is_first and not runner):
            return
        if runner and runner.verdict.exception() and entry and _is_to_be_requeued(entry):
            del self._runners[job_id]  # its runner for the machine will give the verdict
            return
        reply, warnings = self._submitters.pop(job_id)
        if runner and not runner.verdict.exception():
            started = runner.verdict.result()
            reply.set_result(Accepted(started.status, started.summary, tuple(warnings)))
        elif entry and not runner:  # it has been requeued behind others
            reply.set_result(self._queued(entry))
        else:
            reply.set_exception(
                self._refusal(job_id, runner.verdict.exception() if runner else None)
            )

    def _refusal(self, job_id: str, error: BaseException | None) -> BaseException:
        """`error` is its runner's. A job that is refused at once leaves no trace."""
        if (entry := self._lines.get(job_id)) and spool.take(job_id):
            self._lines.remove(entry)
            self._tally.remove(entry)
            discard(job_id)
        elif (record := history.load(job_id)) and record.is_over and record.pid is None:
            return NotObtainedError(record.reason)  # we have dropped it ourselves meanwhile
        return error or HoldEndedError("the job was cancelled")

    def _restart(self, entry: Entry) -> None:
        """See to the first job of a line, which has no runner just now."""
        last, now = self._runners.get(entry.id), time.monotonic()
        if last and (not last.verdict.done() or entry.id in self._submitters):
            return
        if entry.hold and (reason := _why_it_has_ended(entry.hold)):
            for each in self._lines.of(entry.line):
                self._leave_hold(each, reason)
            self._work.put(lambda: None)  # there may be new lines
        elif last and last.attempt >= _MOST_RUNNERS:
            self._drop(
                entry, f"its runner ended {last.attempt} times; see {entry.record.log}", code=1
            )
        elif not last or now >= last.retry_at:
            attempt = last.attempt + 1 if last else 1
            verdict = in_thread(lambda: self._start_runner(entry))
            self._runners[entry.id] = _Runner(verdict, attempt, now + 2 ** (attempt - 2) - 0.5)
            verdict.add_done_callback(lambda _: self._work.put(lambda: None))

    def _start_runner(self, entry: Entry) -> Started:
        if (surroundings := read_surroundings(entry.id)) is None:
            reason = f"its environment is gone from {spool.environment_path(entry.id).parent}"
            self._work.put(lambda: self._drop(entry, reason, code=1))
            raise KeepGPUError(reason)
        submitter = self._submitters.get(entry.id)
        child = detach.Child(
            "keep_gpu.sweeps.runner:main",
            entry.record.name,
            (entry.id, submitter is not None),
            history.job_log(entry.id),
            surroundings.environment,
            detach.Install(entry.python, entry.python_path),
        )
        return await_start(child, submitter[1].append if submitter else lambda warning: None)

    def _leave_hold(self, entry: Entry, reason: str) -> None:
        surroundings = read_surroundings(entry.id) if entry.record.options.get("requeue") else None
        if surroundings is None:
            self._drop(entry, reason)
            return
        job, surroundings = entry.job.on_machine(), surroundings.outside_its_hold()
        record = replace(job.to_record(), log=entry.record.log)
        moved = replace(entry, record=record, line=line_of(job, None, surroundings.environment))
        surroundings.write(entry.id)
        moved.write(Stage.WAITING)
        history.store(entry.id, record)
        self._runners.pop(entry.id, None)
        self._lines.remove(entry)
        self._lines.add(moved)

    def _drop(
        self,
        entry: Entry,
        reason: str,
        outcome: str = "failed",
        code: int = 75,
        cause: str | None = None,
    ) -> None:
        """End a job that has not started, unless its runner has just taken it."""
        self._lines.remove(entry)
        if spool.take(entry.id):
            self._tally.end(entry, history.not_started(entry.record, outcome, code, reason, cause))

    def _tell_holds(self) -> None:
        """A hold sees only the first of its jobs. It is told how many there are in all."""
        under_way = self._tally.holds()
        counts = dict.fromkeys([*self._backlogs, *under_way], 0) | self._lines.count_by_hold()
        for hold, count in counts.items():
            if self._backlogs.get(hold) != count and _tell(hold, count):
                self._backlogs[hold] = count
            if hold not in under_way and not self._backlogs.get(hold):
                self._backlogs.pop(hold, None)


def _as_listed(job_id: str) -> HoldStatus:
    return HoldStatus(name=spool.name_in(job_id), uid=os.geteuid(), id=job_id)


def _dismiss(job_id: str) -> None:
    """The runner of a job that has been dropped."""
    with suppress(KeepGPUError):
        holds.find(_as_listed(job_id), spooled=False).stop(protocol.Stop())


def _pass_on(source: Future[Any], target: Future[Any]) -> None:
    def copy(_: object) -> None:
        if error := source.exception():
            target.set_exception(error)
        else:
            target.set_result(source.result())

    source.add_done_callback(copy)


def _why_it_has_ended(hold: HoldStatus) -> str | None:
    """`None` also for a hold that does not answer."""
    try:
        status = holds.find(hold, spooled=False).status
    except HoldEndedError:
        records = (each.record for each in history.find([hold.name]) if each.record.pid == hold.pid)
        cause, reason = next(((each.outcome, each.reason) for each in records), (None, None))
        return f"its hold {hold.name} {how_it_ended(cause, reason)}"
    return f"its hold {status.ending_words}" if is_ending(status) else None


def _is_to_be_requeued(entry: Entry) -> bool:
    return bool(entry.hold and entry.job.settings.requeue and _why_it_has_ended(entry.hold))


def _tell(hold: HoldStatus, count: int) -> bool:
    """False if it is worth another try."""
    try:
        holds.find(hold, spooled=False).ask(
            protocol.Backlog(count), protocol.Done, holds.STATUS_SECONDS
        )
    except holds.NoAnswerError:
        return False
    except KeepGPUError:  # it has ended, or is of a release that has no use for the number
        pass
    return True
