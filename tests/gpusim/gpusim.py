#!/usr/bin/env python3
"""A simulated GPU machine beneath real PyTorch, nvidia-ml-py and pyrsmi. See README.md."""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import json
import os
import select
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

HERE = Path(__file__).resolve().parent
GIB = 2**30
# Bit order matches `enum Fault` in src/machine.h.
FAULTS = (
    "lost",
    "no-utilization",
    "no-memory-info",
    "no-processes",
    "host-pids",
    "exclusive",
    "telemetry-hangs",
    "no-telemetry",
    "reversed-order",
    "wide-handles",
    "garbled-name",
    "old-driver",
    "no-uvm",
    "no-limits",
    "no-samples",
    "partitioned",
    "card-total",
    "odd-function",
    "no-uuid",
    "average-power",
    "slow-arrival",
)
# Where each way of installing ROCm has AMD SMI, below its own folder in the build.
ROCM_INSTALLS = {
    "system": "lib/libamd_smi.so",
    "6.3": "lib/libamd_smi.so",
    "wheels": "_rocm_sdk_core/lib/libamd_smi.so.26",
}
# Bits match `enum Role` in src/machine.h.
COMPUTE, GRAPHICS, MPS_SERVER = 1, 2, 4
PR_SET_NAME = 15


def build() -> Path:
    """Compile the library, once per version of its source, and return its path."""
    sources = sorted((HERE / "src").iterdir())
    recipe = b"".join(path.read_bytes() for path in [*sources, HERE / "gpusim.py"])
    digest = hashlib.sha256(recipe).hexdigest()
    root = Path(tempfile.gettempdir()) / f"gpusim-{os.getuid()}-{digest[:12]}"
    if not root.exists():
        draft = Path(tempfile.mkdtemp())
        (draft / "lib").mkdir()
        flags = ["-O2", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"]
        c_files = [path for path in sources if path.suffix == ".c"]
        subprocess.run(
            ["cc", *flags, *c_files, "-o", draft / "lib/libgpusim.so", "-ldl"], check=True
        )
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            (draft / "lib" / name).symlink_to("libgpusim.so")
        for install, place in ROCM_INSTALLS.items():
            smi = draft / f"rocm-{install}" / place
            smi.parent.mkdir(parents=True)
            if install == "6.3":  # it finds the machine in the preloaded library
                old = ["-DROCM_6_3", HERE / "src/amdsmi.c"]
                subprocess.run(["cc", *flags, *old, "-o", smi], check=True)
            else:
                smi.symlink_to(os.path.relpath(draft / "lib/libgpusim.so", smi.parent))
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755)  # whatever the umask, for tenants that run as other users
        try:
            draft.rename(root)
        except OSError:  # another process built it first
            shutil.rmtree(draft)
    return root / "lib/libgpusim.so"


def load(path: str | None = None) -> ctypes.CDLL:
    library = ctypes.CDLL(path or os.environ.get("GPUSIM_LIBRARY") or str(build()))
    library.gpusim_report.restype = library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def prepended(folders: list[Path], variable: str) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def rocm_environment(built: Path, rocm: str, amdsmi: str | None) -> dict[str, str]:
    env, sites = {}, [HERE / "rocm_site"]
    if rocm == "wheels":
        sites.append(built / "rocm-wheels")
    else:
        env["ROCM_PATH"] = str(built / f"rocm-{rocm}")
    if amdsmi:
        sites.append(HERE / "amdsmi_site")
        env["GPUSIM_AMDSMI"] = amdsmi
    return env | {"PYTHONPATH": prepended(sites, "PYTHONPATH")}


class Machine:
    """A simulated machine. Processes started with `env` run on it."""

    def __init__(self, state: Path, env: dict[str, str]) -> None:
        self.state = state
        self.env = env
        self._library = load(env.get("GPUSIM_LIBRARY"))

    @classmethod
    def create(
        cls,
        folder: Path,
        gpus: int = 2,
        gib: float = 80,
        amd: bool = False,
        sample_ms: float = 200,
        call_costs: bool = False,
        rocm: str = "system",
        amdsmi: str | None = None,
        serial: int = 0,
    ) -> Machine:
        library, state = build(), folder.resolve() / "gpusim.state"
        for path in (state, Path(f"{state}.uvm")):
            path.unlink(missing_ok=True)
            path.touch()
            path.chmod(0o666)  # tests may run tenants as other users
        size, period = ctypes.c_uint64(int(gib * GIB)), ctypes.c_double(sample_ms / 1000)
        if load(str(library)).gpusim_create(
            bytes(state), gpus, size, amd, period, call_costs, serial
        ):
            raise ValueError(
                f"cannot create a machine of {gpus} GPUs, {gib} GiB and {sample_ms} ms in {folder}"
            )
        env = {
            "GPUSIM_STATE": str(state),
            "GPUSIM_LIBRARY": str(library),
            "LD_PRELOAD": str(library),
            "LD_LIBRARY_PATH": prepended([library.parent], "LD_LIBRARY_PATH"),
            "CUDA_MPS_PIPE_DIRECTORY": str(state.with_name("nvidia-mps")),  # never the host's
        }
        if amd:
            env |= rocm_environment(library.parent.parent, rocm, amdsmi)
        return cls(state, env)

    def report(self) -> dict[str, Any]:
        """What is really on each GPU, whatever faults hide from the telemetry."""
        text = self._library.gpusim_report(bytes(self.state))
        if text is None:
            raise FileNotFoundError(self.state)
        return dict(json.loads(text))

    def fault(self, name: str, gpu: int | None = None, on: bool = True) -> None:
        indices = range(len(self.report()["gpus"]))
        if gpu is not None and gpu not in indices:
            raise ValueError(f"the machine has no GPU {gpu}")
        for index in indices if gpu is None else [gpu]:
            if self._library.gpusim_fault(index, 1 << FAULTS.index(name), on, bytes(self.state)):
                raise FileNotFoundError(self.state)


def call(status: int) -> None:
    if status:
        sys.exit(f"CUDA error: {load().cudaGetErrorString(status).decode()}")


def arrive(gpu: int, roles: int, comm: str | None) -> ctypes.CDLL:
    """Open a context, with the name and the roles in place by the time that it is listed."""
    if comm:
        ctypes.CDLL(None).prctl(PR_SET_NAME, os.fsencode(comm), 0, 0, 0)
    cuda = load()
    cuda.gpusim_roles(roles)
    call(cuda.cudaSetDevice(gpu))
    return cuda


def mps_server(gpu: int) -> NoReturn:
    """Be an MPS daemon and its server, which serves one user at a time, until a signal ends it."""
    path = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "control")
    os.umask(0)  # for other users
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    control.bind(str(path))
    control.listen()
    card = arrive(gpu, COMPUTE | MPS_SERVER, "nvidia-cuda-mps").gpusim_card(gpu)
    print(json.dumps({"started": os.getpid()}), flush=True)
    users: dict[socket.socket, int] = {}  # in order of arrival
    served: set[socket.socket] = set()
    while True:
        for ready in select.select([control, *users], [], [])[0]:
            if ready is control:
                client = control.accept()[0]
                peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pid, users[client], _ = struct.unpack("iII", peer)
                print(json.dumps({"connected": pid}), flush=True)
            else:  # a client says nothing, so it has gone
                del users[ready]
                served.discard(ready)
                ready.close()
        for client, user in users.items():
            if client not in served and all(users[each] == user for each in served):
                served.add(client)
                with suppress(OSError):
                    client.send(bytes([card]))


def job(
    gpu: int, gib: float, duty: float, seconds: float, roles: int = COMPUTE, comm: str | None = None
) -> int:
    """Be somebody's job: take memory, then alternate 20 ms kernels with pauses."""
    cuda, pointer = arrive(gpu, roles, comm), ctypes.c_void_p()
    call(cuda.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(int(gib * GIB))))
    event, kernel, waits = ctypes.c_void_p(), 0.02, []
    call(cuda.cudaEventCreateWithFlags(ctypes.byref(event), 1))
    print(json.dumps({"started": os.getpid()}), flush=True)
    end = time.monotonic() + seconds
    while duty and (start := time.monotonic()) < end:
        call(cuda.gpusim_kernel(ctypes.c_double(kernel)))
        call(cuda.cudaEventRecord(event, None))
        call(cuda.cudaEventSynchronize(event))
        waits.append(time.monotonic() - start)
        time.sleep(kernel * (1 - duty) / duty)
    time.sleep(max(0, end - time.monotonic()))
    slowdown = sum(waits) / len(waits) / kernel if waits else None
    print(json.dumps({"kernels": len(waits), "slowdown": slowdown}))
    return 0


def parser() -> argparse.ArgumentParser:
    shape = argparse.ArgumentParser(add_help=False)
    shape.add_argument("--gpus", type=int, default=2)
    shape.add_argument("--gib", type=float, default=80, help="memory per GPU")
    shape.add_argument("--amd", action="store_true")
    shape.add_argument("--rocm", choices=ROCM_INSTALLS, default="system", help="with --amd")
    shape.add_argument("--amdsmi", choices=("vram", "gtt", "broken"), help="add AMD's package")
    shape.add_argument("--sample-ms", type=float, default=200, help="utilization sample period")
    shape.add_argument("--call-costs", action="store_true", help="burn NVML's real CPU time")
    top = argparse.ArgumentParser(description=__doc__)
    commands = top.add_subparsers(dest="command", required=True)
    commands.add_parser("run", parents=[shape], help="run a command on a new machine").add_argument(
        "argv", nargs="+"
    )
    commands.add_parser("env", parents=[shape], help="print shell exports for a new machine")
    commands.add_parser("show", help="print what is on each GPU, as JSON")
    fault = commands.add_parser("fault", help="switch a fault on or off")
    fault.add_argument("name", choices=FAULTS)
    fault.add_argument("--gpu", type=int, help="default: all")
    fault.add_argument("--off", action="store_true")
    tenant = commands.add_parser("job", help="be somebody's job")
    tenant.add_argument("--gpu", type=int, default=0, help="visible ordinal")
    tenant.add_argument("--gib", type=float, default=1)
    tenant.add_argument("--duty", type=float, default=1, help="busy share of the time, 0 to 1")
    tenant.add_argument("--seconds", type=float, default=5)
    tenant.add_argument("--graphics", action="store_true", help="be listed only as graphics")
    tenant.add_argument("--compute", action="store_true", help="with --graphics: as both")
    tenant.add_argument("--comm", metavar="NAME", help="process name, cut to 15 bytes")
    server = commands.add_parser("mps-server", help="be an MPS server, until a signal ends it")
    server.add_argument("--gpu", type=int, default=0, help="visible ordinal")
    return top


def main() -> int:
    args = parser().parse_args()
    if args.command in ("run", "env"):
        folder = Path(tempfile.mkdtemp(prefix="gpusim-machine-"))
        folder.chmod(0o755)
        shape = args.gpus, args.gib, args.amd, args.sample_ms, args.call_costs
        env = Machine.create(folder, *shape, args.rocm, args.amdsmi).env
        if args.command == "run":
            os.execvpe(args.argv[0], args.argv, os.environ | env)
        print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in env.items()))
        return 0
    if "GPUSIM_STATE" not in os.environ:
        sys.exit("gpusim: no machine here; use `run` or `env` first")
    if args.command == "job":
        roles = GRAPHICS | (COMPUTE if args.compute else 0) if args.graphics else COMPUTE
        return job(args.gpu, args.gib, args.duty, args.seconds, roles, args.comm)
    if args.command == "mps-server":
        mps_server(args.gpu)
    machine = Machine(Path(os.environ["GPUSIM_STATE"]), {})
    if args.command == "fault":
        machine.fault(args.name, args.gpu, not args.off)
    else:
        print(json.dumps(machine.report(), indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
