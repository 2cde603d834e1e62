"""Where `--report` goes."""

import json
import os
from pathlib import Path

from keep_gpu.errors import SettingsError
from keep_gpu.reports.report import JobReport
from keep_gpu.system.files import absolute, draft_of, write_atomically


class ReportFile:
    """The report's file, or `-` for stdout."""

    def __init__(self, path: str) -> None:
        self.path = absolute(path)
        self._given, self._to_stdout = path, path == "-"

    def check(self) -> str:
        """Before the job runs, not after. Returns a path that means the same in any folder."""
        if (path := self._given) == "-":
            return path
        try:
            if self.path.is_dir():
                raise SettingsError(f"cannot write the report {path}: it is a folder")
            if self.path.exists() and not os.access(self.path, os.W_OK):
                raise SettingsError(f"cannot write the report {path}: Permission denied")
            if not self._is_stream:
                draft = draft_of(self.path.resolve())
                draft.touch(exist_ok=False)
                draft.unlink()
        except OSError as error:
            raise SettingsError(f"cannot write the report {path}: {error.strerror}") from None
        return str(self.path)

    @property
    def _is_stream(self) -> bool:
        """Such as /dev/stdout or a FIFO, which must be written to and never replaced."""
        special = self.path.exists() and not self.path.is_file()
        return special or self.path.parent in (Path("/dev"), Path("/dev/fd"))

    def deliver_unless_a_stream(self, report: JobReport) -> None:
        """Deliver only to a regular file or stdout, when there is no time to wait for a reader."""
        if not self._is_stream:
            self.deliver(report)

    def deliver(self, report: JobReport) -> None:
        """A failure goes into the report's notes, since it must not change the job's result."""
        text = json.dumps(report.to_dict(), indent=2) + "\n"
        try:
            if self._to_stdout:
                print(text, end="", flush=True)
            elif self._is_stream:
                with self.path.open("a") as stream:
                    stream.write(text)
            else:
                write_atomically(self.path.resolve(), text)
        except OSError as error:
            report.notes.append(f"could not write the report: {error.strerror}")
