"""What a stop comes to. The hold's own step finds that, and every face shows these words."""

from dataclasses import dataclass

from keep_gpu.system.text import plural
from keep_gpu.units import format_duration


@dataclass(frozen=True)
class Outlook:
    gpus_now: int = 0  # that it gives up
    gpus_later: int = 0
    was_ending: bool = False  # then its waiting jobs have been dealt with
    jobs_unrun: int = 0
    jobs_requeued: int = 0  # for the machine
    # Of a stop that waits for the hold's jobs
    is_after_jobs: bool = False
    seconds_left: float | None = None  # until its time is up, if jobs wait
    requeues_then: bool = False

    def words(self, label: str, is_done: bool = False) -> str:
        """`is_done`: the stop has been made, and is not only foretold."""
        return "\n".join(filter(None, [self._of_gpus(label, is_done), *self.of_jobs()]))

    def _of_gpus(self, label: str, is_done: bool) -> str:
        now, later = plural(self.gpus_now, "GPU"), plural(self.gpus_later, "GPU")
        if self.is_after_jobs:
            return f"{label} will end once its jobs have."
        if self.gpus_later and self.was_ending:
            return f"{label} is ending already, and gives up {later} when the work there ends."
        if self.gpus_later:
            first = f"{now} now, and " if self.gpus_now else ""
            return f"{label} gives up {first}{later} when the work there ends."
        if is_done:
            return f"Stopped {label}."
        return f"{label} gives up {now} now." if self.gpus_now else f"{label} leaves the queue."

    def of_jobs(self) -> list[str]:
        sentences = []
        if self.seconds_left is not None:
            left = format_duration(self.seconds_left)
            fate = "move to the machine's queue, except any with --no-requeue"
            fate = fate if self.requeues_then else "are not run, except any with --requeue"
            sentences.append(f"Its time is up in {left}.\nJobs waiting then {fate}.")
        if self.jobs_requeued:
            sentences.append(
                f"That moves {plural(self.jobs_requeued, 'job')} to the machine's queue."
            )
        if self.jobs_unrun:
            sentences.append(
                f"That leaves {plural(self.jobs_unrun, 'job')} not run. "
                "To run what is left: keep-gpu rerun --unfinished"
            )
        return sentences
