import re
import subprocess
import sys

from tests.support import ROOT

PACKAGE = ROOT / "src/keep_gpu"
# From the bottom up. A module imports from its own layer and those before it.
LAYERS = [
    "errors units system settings config status",
    "devices",
    "control",
    "machine",
    "hold api",
    "controller",
    "coordinator single_gpu_controller global_gpu_controller",
    "jobs remote ray service doctor",
    "cli __main__ __init__",
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}


def test_imports_point_down_only():
    upward = [
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        for name in re.findall(r"from keep_gpu(?:\.| import )([a-z]\w*)", path.read_text())
        if RANK[name] > RANK[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_importing_the_package_disturbs_nothing():
    program = """
import inspect, logging, os, sys, threading
before = dict(os.environ)
from keep_gpu import *
from keep_gpu.single_gpu_controller.base_gpu_controller import BaseGPUController as Base
from keep_gpu.single_gpu_controller.cuda_gpu_controller import CudaGPUController as Cuda
from keep_gpu.single_gpu_controller.rocm_gpu_controller import RocmGPUController as Rocm
from keep_gpu.global_gpu_controller.global_gpu_controller import GlobalGPUController as Global
assert (Base, Cuda, Rocm) == (BaseGPUController, CudaGPUController, RocmGPUController)
assert Global is GlobalGPUController and inspect.isabstract(Base)
assert not {"torch", "pynvml", "pyrsmi", "typer", "rich", "ray", "httpx"} & sys.modules.keys()
assert not logging.root.handlers and not logging.getLogger("keep_gpu").handlers
assert os.environ == before and threading.active_count() == 1
assert "libcuda" not in open("/proc/self/maps").read()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
