"""A hold of 0.2.0, as far as other holds see it: `stand_in.py STATUS_FILE SOCKET...`"""

import json
import os
import select
import socket
import sys
from contextlib import suppress
from pathlib import Path


def answer(request, status):
    if request.get("op") == "status":
        return status
    if request.get("op") == "wants":
        waited_for = [gpu["uuid"] for gpu in status["gpus"] if gpu["state"] == "waiting"]
        return {"wants": waited_for, "shares": False}
    return {"error": "this hold does not know that request", "kind": "SettingsError"}


def serve(status_file, *names):
    status = json.loads(Path(status_file).read_text()) | {"pid": os.getpid(), "uid": os.getuid()}
    listeners = [socket.socket(socket.AF_UNIX) for _ in names]
    for listener, name in zip(listeners, names, strict=True):
        name = name.format(pid=os.getpid())
        listener.bind(f"\0keep-gpu/{os.environ['KEEP_GPU_NAMESPACE']}/{name}")
        listener.listen(512)
    print("listening", flush=True)
    while True:
        for listener in select.select(listeners, [], [])[0]:
            # Those who only want to know our pid hang up at once.
            with listener.accept()[0] as client, suppress(OSError, ValueError):
                request = json.loads(client.makefile().readline())
                client.sendall(json.dumps(answer(request, status)).encode() + b"\n")


if __name__ == "__main__":
    serve(*sys.argv[1:])
