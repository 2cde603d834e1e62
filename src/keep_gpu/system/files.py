"""Where our files go, and how one is replaced."""

import os
from pathlib import Path


def state_folder() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "keep-gpu").absolute()


def draft_of(path: Path) -> Path:
    """An unused name beside `path`, and so on the same file system."""
    return path.with_name(f".keep-gpu-{os.urandom(8).hex()}")


def write_atomically(
    path: Path, text: str, mode: int | None = None, owner: tuple[int, int] | None = None
) -> None:
    """A reader sees the old file or the new one, never a part. Raises `OSError`."""
    draft = draft_of(path)
    try:
        with draft.open("x", encoding="utf-8") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            if owner:
                os.fchown(file.fileno(), *owner)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
