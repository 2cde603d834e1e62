"""Put the files of `stored/` into a box, as if their release had written them there today.

Each folder of `stored/` is named after a released commit. It has what that release wrote for
alice (uid 1000) on the machine gpu1, and files that users wrote for it. Never change those files;
add a folder for each new release.

    config/, state/    keep-gpu's parts of ~/.config and ~/.local/state/keep-gpu
    sweep/             the state folder while a hold had one running job, and three jobs waited
    *.sql              dumps of ledgers
    *.json             what the release answered: for those files, in a report, or on a socket
"""

import json
import os
import re
import socket
import sqlite3
import sys
import time
import zlib
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

STORED = Path(__file__).with_name("stored")
DAY = 86400

_WRITTEN_AT = 1798586400
_DAYS_SINCE = int(time.time() - _WRITTEN_AT) // DAY - 1  # so that it is all in the recent past
_BOOT = "b007b007-0000-4000-8000-000000000001"
_TIME = "%Y-%m-%dT%H:%M:%SZ"


def _crc(value):
    return f"{zlib.crc32(value.encode()):08x}"


def _of_this_boot(box):
    """How 0.2.0 would have named this boot, and the box's user and namespaces within it."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    net, mnt, pid = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "pid"))
    scope = f"{boot}-{os.geteuid()}-{_crc(ascii([net, mnt, box.env['KEEP_GPU_NAMESPACE']]))}"
    return {
        f"{_BOOT}-1000-5c09e000-91d5face": f"{scope}-{_crc(pid)}",
        f"{_BOOT}-1000-5c09e000": scope,
        _BOOT: boot,
        "pid:[4026531836]": pid,
    }


def localized(box, text, same_boot=False):
    """With the box's paths, host and user in place of alice's, and times that are recent."""
    needed = {"KEEP_GPU_NAMESPACE", "PYTHONPATH", *(box.machine.env if box.machine else ())}
    variables = {name: box.env[name] for name in needed & box.env.keys()}
    imports = [os.path.abspath(each) for each in sys.path]
    changes = {
        '"KEEP_GPU_NAMESPACE": "lab"': json.dumps(variables)[1:-1],
        '["/home/alice/venv/lib/python3.11/site-packages"]': json.dumps(imports),
        "/home/alice/venv/bin/python": sys.executable,
        "/home/alice/.local/state": box.env["XDG_STATE_HOME"],
        "/home/alice": str(box.folder),
        '"host": "gpu1"': f'"host": "{socket.gethostname()}"',
        '"uid": 1000': f'"uid": {os.geteuid()}',
        '"cpus": [0, 1]': f'"cpus": {sorted(os.sched_getaffinity(0))}',
    } | (_of_this_boot(box) if same_boot else {})
    text = re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)

    def later_time(found):
        return (datetime.strptime(found[0], _TIME) + timedelta(_DAYS_SINCE)).strftime(_TIME)

    def later_id(found):
        return f"{int(found[0]) + _DAYS_SINCE * DAY * 10**9:020d}"

    text = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", later_time, text)
    return re.sub(r"\d{20}(?=-)", later_id, text)


def stored_json(box, name):
    return json.loads(localized(box, (STORED / name).read_text()))


def _copy(box, source, target, same_boot=False):
    files = [path for path in (STORED / source).rglob("*") if path.is_file()]
    assert files, source
    for path in files:
        copy = target / localized(box, str(path.relative_to(STORED / source)), same_boot)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(localized(box, path.read_text(), same_boot))


def restore_config(box, release):
    _copy(box, f"{release}/config", box.folder / ".config")


def restore_state(box, source, same_boot=False):
    """The processes that the files speak of have gone, with or without a reboot."""
    _copy(box, source, state := box.folder / "keep-gpu", same_boot)
    (box.folder / "project").mkdir()
    if source.startswith("51f8d42"):
        (state / "first-host").symlink_to(socket.gethostname())


def restore_ledger(box, dump="102a3d6/ledger.sql", days_later=0):
    """Put it where a user's own ledger is kept."""
    (path := box.folder / "keep-gpu" / "ledger.db").parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as ledger:
        ledger.executescript((STORED / dump).read_text())
        with ledger:
            shift = (
                "UPDATE tallies SET bucket = bucket + :by, first = first + :by, last = last + :by"
            )
            ledger.execute(shift, {"by": days_later * DAY})
    return path
