import ast
import graphlib
import subprocess
import sys
from collections import Counter

from tests.support import ROOT

SOURCE = ROOT / "src"
# From the bottom up. A module imports from its own layer and those before it.
LAYERS = [
    "errors units",
    "system",
    "options config status",
    "gpus",
    "occupancy",
    "controller",
    "storage",
    "machine",
    "ledger",
    "hold",
    "service ssh shell",
    "jobs",
    "sweeps",
    "api doctor single_gpu_controller global_gpu_controller",
    "web mcp",
    "cli __main__",
    "ray runpod",
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}


def imports():
    """What each module imports of ours, also inside functions and for type checkers only."""
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    del paths["keep_gpu"]  # it loads its names at first use
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {each.name for each in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{each.name}" for each in node.names):
                    graph[module] |= {name if name in paths else node.module} & paths.keys()
    return graph


def test_imports_point_down_only():
    upward = [
        (module, imported)
        for module, all_imported in imports().items()
        for imported in all_imported
        if RANK[imported.split(".")[1]] > RANK[module.split(".")[1]]
    ]
    assert upward == []


def test_imports_go_in_no_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # or it names the circle
    assert order.index("keep_gpu.hold.hold") < order.index("keep_gpu.hold.launch")


def test_the_help_loads_no_extra():
    program = """
import sys
from keep_gpu.cli.app import run
try:
    run()
finally:
    assert not {"ray", "httpx", "dotenv"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert {"ray", "runpod"} <= set(done.stdout.split())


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


def test_a_modules_name_occurs_once():
    names = Counter(path.stem for path in SOURCE.rglob("*.py") if path.stem != "__init__")
    assert [name for name, count in names.items() if count > 1] == []
