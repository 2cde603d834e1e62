"""The one process that looks after a user's spool on this machine. `planning` decides for it.

All that it knows is in the spool, so it may be killed at any moment. It ends when that is empty.
"""

import functools
import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from keep_gpu.errors import HoldEndedError, KeepGPUError, NotPermittedError, SettingsError
from keep_gpu.machine import protocol, registration, requests, roster, spool_access
from keep_gpu.machine.handle import Handle
from keep_gpu.machine.protocol import Request
from keep_gpu.machine.server import Server
from keep_gpu.machine.sockets import Peer
from keep_gpu.status import how_it_ended, name_in
from keep_gpu.storage import history, outcomes, spool
from keep_gpu.storage.job import Job, read_job
from keep_gpu.storage.spool import Entry, Stage
from keep_gpu.sweeps import planning, submission
from keep_gpu.sweeps.planning import Attempt, SpoolState
from keep_gpu.system import notify, processes, spawn
from keep_gpu.system.notify import Listener
from keep_gpu.system.threads import Mailbox, best_effort, in_thread
from keep_gpu.units import now_text

_LOOK_SECONDS = 1  # for runners that were killed. The others wake us when they start and end
_REST_FOR_A_LOOK = 30  # times its length, while jobs come. A long sweep makes for long looks
_LONGEST_REST_SECONDS = 30  # a submitter may have been killed before it could wake us
_LINGER_SECONDS = 1  # for whoever has started us, and is about to wake us
_TERM_CODE = 128 + signal.SIGTERM
_NOTIFY_SECONDS = 5  # for one command, before the next starts beside it


def main(task: None, send: spawn.Send) -> None:
    os.chdir("/")  # so as to keep nobody's folder in use
    spool.announce_presence()
    while True:
        try:
            dispatcher = Dispatcher()
        except SettingsError:  # another one was quicker
            return
        finally:
            send("ready")
        dispatcher.serve()
        history.prune()
        if not spool.ids(*Stage):  # a job may have come just before our socket closed
            return


class Dispatcher:
    def __init__(self) -> None:
        self._calls: Mailbox[tuple[Request, Future[Any]]] = Mailbox()
        self._login = processes.login()
        self._lines: dict[str, dict[str, Entry]] | None = None  # as of the last look, and since
        self._endings: dict[str, tuple[str | None, str | None]] = {}  # causes and reasons, by hold
        self._attempts: dict[str, Attempt] = {}
        self._counted_holds: set[str] = set()  # those that believe that jobs wait for them
        self._listeners: dict[str | None, set[Listener]] = {}  # of each sweep, by its hold's id
        self._outbox: Mailbox[Callable[[], None] | None] = Mailbox()
        self._server = Server(self._respond)
        registration.register(self._server, spool_access.own_name(), spool_access.FOLDER)
        with suppress(SettingsError):  # it is its own login's deputy, unless that has one
            deputy = spool_access.deputy_name(self._login)
            registration.register(self._server, deputy, spool_access.FOLDER)

    def _respond(self, peer: Peer, message: protocol.Message) -> Future[Any]:
        if peer.uid != os.geteuid():
            raise NotPermittedError("this is another user's dispatcher")
        request = requests.read_request(message)
        if not isinstance(request, requests.Wake | requests.Submitted):
            raise SettingsError("this is a dispatcher")  # asked only to see that it is there
        return self._call(request)

    def _call(self, request: Request) -> Future[Any]:
        reply: Future[Any] = Future()
        reply.set_running_or_notify_cancel()
        self._calls.put((request, reply))
        return reply

    def serve(self) -> None:
        sender, busy_at = in_thread(self._send_in_order), time.monotonic()
        state, due_at, look_took = SpoolState([], busy_at), -math.inf, 0.0
        while self._has_work(state) or time.monotonic() - busy_at < _LINGER_SECONDS:
            wakers, timeout = [], min(_LOOK_SECONDS, due_at - time.monotonic())
            is_quiet = True
            while call := self._calls.get(timeout if is_quiet else 0):
                (request, reply), is_quiet = call, False
                if isinstance(request, requests.Submitted):
                    self._place(request.job_id, reply)
                    rest = max(_LOOK_SECONDS, _REST_FOR_A_LOOK * look_took)
                    due_at = min(due_at, time.monotonic() + rest)
                elif request == requests.Wake(can_read=True) and not spool.is_readable():
                    raise SystemExit(0)  # our login has lost the home, and the waker's has it
                else:
                    wakers.append(reply)
            has_changed = is_quiet and spool_access.attendants() != state.attendants
            if wakers or has_changed or time.monotonic() >= due_at:
                busy_at, self._lines = time.monotonic(), None
                due_at = busy_at + _LOOK_SECONDS  # unless all goes well
                with best_effort("looking after the spool"):
                    state = self._settle()
                    lines = planning.lines_of(state.entries).items()
                    self._lines = {key: {each.id: each for each in line} for key, line in lines}
                    rest = _LOOK_SECONDS if state.silent_holds else _LONGEST_REST_SECONDS
                    due_at = min(planning.next_deadline(state), state.now + rest)
                look_took = time.monotonic() - busy_at
            for waker in wakers:
                waker.set_result(None)
        self._server.close()
        self._outbox.put(None)
        sender.result()

    def _has_work(self, state: SpoolState) -> bool:
        """A spool that could not be looked at may have anything."""
        return bool(state.entries or self._counted_holds or self._lines != {})

    def _place(self, job_id: str, reply: Future[Any]) -> None:
        """Without a look, which would make a long sweep's submission quadratic."""
        try:
            if self._lines is None:
                raise KeepGPUError("the spool is not known")
            entry = spool.read(job_id)
            line = self._lines.setdefault(entry.line, {})
            line[job_id] = entry
            while not spool.is_waiting(first := next(iter(line))):
                del line[first]
            with suppress(KeepGPUError):  # the next look sees to that
                if entry.hold_id:
                    lines = (
                        each
                        for key, each in self._lines.items()
                        if key.partition(" ")[0] == entry.hold_id
                    )
                    _tell_count(entry.hold_id, [job for each in lines for job in each.values()])
                else:
                    _tell_count(first, [*line.values()][1:])
            self._counted_holds |= {entry.hold_id} if entry.hold_id else set()
            reply.set_result(requests.Place(len(line) - 1, sum(map(len, self._lines.values()))))
        except Exception as error:
            reply.set_exception(error)

    def _settle(self) -> SpoolState:
        """Act until there is nothing left to do. Raises if an action has failed."""
        while actions := planning.step(state := self._look()):
            errors = []
            for action in actions:
                try:
                    self._carry_out(action)
                except Exception as error:  # one job's trouble must not hold up the others
                    errors.append(error)
            if errors:
                raise errors[0]
        return state

    # Looking

    def _look(self) -> SpoolState:
        # In this order, since a job is attended before it is taken, and before its runner reports.
        entries, attempts = spool.entries(), self._attempts.copy()
        attendants = spool_access.attendants()
        lines = planning.lines_of(entries)
        waiting = {entry.id for line in lines.values() for entry in line}
        for job_id in attempts.keys() - waiting:
            del self._attempts[job_id], attempts[job_id]
        on_holds: dict[str | None, list[Entry]] = defaultdict(list)
        for line in lines.values():
            on_holds[line[0].hold_id] += line
        self._endings, silent = {}, set()
        for hold_id in self._counted_holds | {each.hold_id for each in entries if each.hold_id}:
            self._counted_holds.add(hold_id)
            try:
                _tell_count(hold_id, on_holds[hold_id])
            except HoldEndedError:
                if ending := Handle.of(hold_id).ending():
                    self._endings[hold_id] = ending
                else:  # its record is about to say how
                    silent.add(hold_id)
            except KeepGPUError:
                silent.add(hold_id)
            if hold_id in self._endings or not (hold_id in silent or on_holds[hold_id]):
                self._counted_holds.remove(hold_id)
        for first, *others in (line for line in lines.values() if not line[0].hold_id):
            with suppress(KeepGPUError):  # it has no runner yet, and its runner will wake us
                _tell_count(first.id, others)
        return SpoolState(entries, time.monotonic(), attendants, attempts, {*self._endings}, silent)

    # Acting

    def _carry_out(self, action: planning.Action) -> None:
        match action:
            case planning.StartRunner(job_id):
                self._start_runner(job_id)
            case planning.Drop(job_id, reason, exit_code):
                if spool_access.drop(job_id, "failed", exit_code, reason):
                    in_thread(lambda: Handle.of(job_id).stop(requests.Stop()))  # its runner, if any
            case planning.LeaveHold(job_id, hold_id):
                self._leave_hold(job_id, hold_id)
            case planning.TellEnd(job_id, stage):
                self._tell_end(job_id, stage)
            case planning.ConcludeSweep(hold_id, job_ids):
                self._conclude(hold_id, job_ids)

    def _start_runner(self, job_id: str) -> None:
        if not (job := _whole_job(job_id)) or job.environment is None:
            reason = f"its environment is gone from {history.environment_path(job_id).parent}"
            spool_access.drop(job_id, "failed", 1, reason)
            return
        number = last.number + 1 if (last := self._attempts.get(job_id)) else 1
        if number > planning.PATIENT_ATTEMPTS and number % 2:  # its own install may have gone
            job = replace(job, install=None)
        attempt, verdict = (
            Attempt(number, time.monotonic(), True),
            in_thread(lambda: self._spawn(job)),
        )
        self._attempts[job_id] = attempt

        def on_verdict(_: object) -> None:
            if self._attempts.get(job_id) is attempt:
                self._attempts[job_id] = attempt._replace(is_starting=False)
            self._call(requests.Wake())

        verdict.add_done_callback(on_verdict)

    def _spawn(self, job: Job) -> None:
        if job.login != self._login:
            deputy, request = (
                spool_access.deputy_name(job.login),
                requests.StartRunner(job.id, job.install is None),
            )
            if spool_access.ask(deputy, request, protocol.Done, math.inf):
                return
            job.say(
                "the login that submitted it has ended, so it gets a later one's groups and limits"
            )
        try:
            submission.start_runner(job)
        except OSError as error:
            job.say(f"it cannot be started just now, and goes on waiting: {error}")

    def _leave_hold(self, job_id: str, hold_id: str) -> None:
        job, (cause, reason) = _whole_job(job_id), self._endings[hold_id]
        if not (job and job.outlives(cause) and job.environment is not None):
            reason = f"its hold {name_in(hold_id)} {how_it_ended(cause, reason)}"
            spool_access.drop(job_id, "failed", HoldEndedError.exit_code, reason)
            return
        self._attempts.pop(job_id, None)
        submission.move_to_machine(job)

    def _tell_end(self, job_id: str, stage: Stage) -> None:
        # It may only have been on its way into the spool, and a listing of sockets can skip one.
        if spool.is_waiting(job_id) or spool_access.has_runner(job_id):
            return
        job = _whole_job(job_id)
        if job and (found := history.read(job_id, as_stored=True)):
            record = found.record
            if stage is Stage.CANCELLED:
                record = history.not_started(
                    record, "cancelled", _TERM_CODE, "stopped", outcomes.BY_NAME
                )
                job.record_end(record)
            elif not record.is_over:
                reason = "its runner was killed"
                record = replace(record, outcome=history.LOST, reason=reason, ended_at=now_text())
                job.record_end(record)
            self._listeners.setdefault(job.hold_id, set()).update(job.listeners)
            self._outbox.put(functools.partial(outcomes.notify_of_end, job.listeners, record))
            if record.outcome == "completed":
                history.environment_path(job_id).unlink(missing_ok=True)
        spool.move(job_id, stage, Stage.ENDED)

    def _conclude(self, hold_id: str | None, job_ids: tuple[str, ...]) -> None:
        if listeners := self._listeners.pop(hold_id, None):
            hold = hold_id and name_in(hold_id)
            records = [*filter(None, map(history.load, job_ids))]
            self._outbox.put(lambda: outcomes.notify_of_empty_queue(listeners, hold, records))
        for job_id in job_ids:
            spool.remove(job_id, Stage.ENDED)

    def _send_in_order(self) -> None:
        """One at a time, since the end of a hold may drop thousands of jobs at once."""
        while send := self._outbox.get():
            with best_effort("a notification"):
                send()
            notify.wait(_NOTIFY_SECONDS)


def _whole_job(job_id: str) -> Job | None:
    """`None` if its record is gone or damaged. Raises if it only cannot be read just now."""
    try:
        return read_job(job_id)
    except FileNotFoundError:
        return None
    except history.DamagedRecordError as error:
        if isinstance(error.__context__, OSError):
            raise
        return None


def _tell_count(own_id: str, waiting: list[Entry]) -> None:
    backlog = requests.Backlog(len(waiting), sum(entry.requeue for entry in waiting))
    Handle.of(own_id).ask(backlog, protocol.Done, roster.STATUS_SECONDS)
