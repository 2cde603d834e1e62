"""Carry out on the host the kernels that an engine launches, as gpusim's own compute nothing.

The host can reach gpusim's device memory, so the engine then reads the results as from a card.
"""

import contextlib
import ctypes
import itertools
import math
import operator
import re
from unittest import mock

from keep_gpu.gpus.nvidia import cuda_driver
from keep_gpu.gpus.nvidia.driver_engine import PTX_PATH

_NANOSECONDS_BETWEEN_LOOKS = 1_000_000  # at %globaltimer
_ARITHMETIC = {
    "mov.u32": int,
    "mov.u64": int,
    "cvta.to.global.u64": int,
    "mad.wide.u32": lambda a, b, c: a * b + c,
    "shr.u64": operator.rshift,
    "sub.u64": lambda a, b: (a - b) % 2**64,
    "max.f32": max,
    "setp.lt.u64": operator.lt,
    "setp.ne.and.u64": lambda a, b, c: a != b and c,
}


def computed(engine):
    """The kernels that it launches in this block have had their effect when the block ends."""
    return {"driver": _ptx_kernels, "torch": _torch_kernels}[engine.name]()


@contextlib.contextmanager
def _ptx_kernels():
    with mock.patch.object(cuda_driver, "call", wraps=cuda_driver.call) as calls:
        yield
    for name, *arguments in (each.args for each in calls.call_args_list):
        if name == "cuLaunchKernel":
            threads, pointers = arguments[4], arguments[9]
            parameters = [ctypes.c_uint64.from_address(each).value for each in pointers]
            for thread in range(threads):
                _run_thread(PTX_PATH.read_text(), parameters, thread)


def _run_thread(ptx, parameters, thread):
    """Only the instructions that our kernel needs are known: any other is a `KeyError`."""
    header, body = re.search(r"\((.*)\)\s*{(.*)}", re.sub("//.*", "", ptx), re.DOTALL).groups()
    lines = [re.findall(r"[^\s,\[\]]+", line) for line in re.split("[;:]", body)]
    labels = {name: lines.index([name]) for name in re.findall(r"(\w+):", body)}
    named = dict(zip(re.findall(r"\.u64 (\w+)", header), parameters, strict=True))
    named["%tid.x"] = thread
    timer = itertools.count(step=_NANOSECONDS_BETWEEN_LOOKS)

    def value(word):
        if word == "%globaltimer":
            return next(timer)
        if word.startswith("0f"):
            return ctypes.c_float.from_buffer(ctypes.c_uint32(int(word[2:], 16))).value
        return int(word) if word.isdigit() else named[word]

    position = 0
    while (words := lines[position]) != ["ret"]:
        position += 1
        match words:
            case [".reg", *_]:
                pass
            case [label] if label in labels:
                pass
            case [predicate, "bra", label]:
                position = labels[label] if named[predicate.removeprefix("@")] else position
            case ["ld.param.u64", register, name]:
                named[register] = named[name]
            case ["ld.volatile.global.f32", register, address]:
                named[register] = ctypes.c_float.from_address(named[address]).value
            case ["st.volatile.global.f32", address, register]:
                ctypes.c_float.from_address(named[address]).value = named[register]
            case [instruction, register, *operands]:
                named[register] = _ARITHMETIC[instruction](*map(value, operands))


@contextlib.contextmanager
def _torch_kernels():
    import torch
    from torch.overrides import TorchFunctionMode

    in_place = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if re.fullmatch("[a-z].*_", function.__name__):
                in_place.append((function, args, kwargs or {}))
            return function(*args, **kwargs or {})

    with Recorder():
        yield
    for function, (tensor, *others), options in in_place:
        row = tensor[0]  # all of a launch's rows would take the host seconds
        memory = (ctypes.c_float * math.prod(row.shape)).from_address(row.data_ptr())
        function(torch.frombuffer(memory, dtype=row.dtype), *others, **options)
