"""Where our files go, and how one is replaced."""

import os
from pathlib import Path

from keep_gpu.errors import SettingsError

LONGEST_FILE = 256 * 1024


def absolute(path: str | Path) -> Path:
    """A path as the user gave it. Raises `SettingsError` if its `~` is nobody's home."""
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise SettingsError(f"{path}: the home folder that this names is not known") from None


def base_folder(variable: str, default: str) -> Path:
    """One of XDG's folders."""
    try:
        return absolute(os.environ.get(variable) or default)
    except SettingsError as error:
        raise SettingsError(f"{error}; set HOME or {variable}") from None


def state_folder() -> Path:
    return base_folder("XDG_STATE_HOME", "~/.local/state") / "keep-gpu"


def folder_of_host() -> Path:
    """For this machine's files, where the state folder itself has another machine's."""
    return state_folder() / "hosts" / os.uname().nodename


def read_text(path: Path) -> str:
    """A file that a user wrote. Raises `SettingsError`."""
    try:
        with absolute(path).open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST_FILE + 1)
        if "\0" in text:  # UTF-16 without a byte order mark decodes, with these between its letters
            raise UnicodeError
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > LONGEST_FILE:
        raise SettingsError(f"{path} is too large: such a file may have 256 KiB at most")
    return text


def exists(path: Path) -> bool:
    """Raises if that cannot be told. From Python 3.14 on, `Path.exists` says no instead."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def rename(source: Path, target: Path) -> None:
    """For a file that nobody else moves. On NFS, a rename that fails may have happened."""
    try:
        source.replace(target)
    except OSError:
        if exists(source) or not exists(target):
            raise


def point(link: Path, text: str) -> None:
    """Keep a short text in a symbolic link, which is read and replaced in one step."""
    link.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = draft_of(link)
    draft.symlink_to(text)
    draft.replace(link)


def draft_of(path: Path) -> Path:
    """An unused name beside `path`, and so on the same file system."""
    return path.with_name(f".keep-gpu-{os.urandom(8).hex()}")


def write_atomically(
    path: Path,
    text: str,
    mode: int | None = None,
    owner: tuple[int, int] | None = None,
    flush: bool = True,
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
            if flush:
                file.flush()
                os.fsync(file.fileno())
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def flush_folder(folder: Path) -> None:
    """So that the files that were just named in it outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
