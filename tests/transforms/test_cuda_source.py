"""What can be checked of the CUDA path with no GPU: its kernels, and its calls into CuPy."""

import ast
import ctypes
import functools
import importlib
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from device_cases import CASES, images

import headrace as hr
from headrace import formats

cupy = pytest.importorskip("cupy", reason="needs CuPy, though no GPU")

ON_THE_HOST = """
#include <math.h>
#define __device__
#define __global__
#define __ldg(address) (*(address))
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
%s
extern "C" void launch(unsigned blocks, unsigned threads, i64* a) {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) %s;
}
"""
CALLS = {
    "render": "render((Entry*)a[0], a[1], a[2])",
    "moments": "moments((i64*)a[0], (i64*)a[1], (double*)a[2], a[3])",
}


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("case", CASES)
def test_kernels_compile_for_a_gpu_and_on_the_host_match_the_cpus(case, monkeypatch, tmp_path):
    from cupy_backends.cuda.libs import nvrtc

    from headrace.transforms.kernels import cpu, cuda

    pipe = hr.Pipeline(formats.Arrays(image=images(case))).map(*CASES[case][2]).batch(10)
    (expected,) = pipe
    libraries = []

    def compile_both_ways(source, name, options):
        program = nvrtc.createProgram(source, "cuda.cu", [], [])
        nvrtc.compileProgram(program, [*options, "-arch=sm_90"])
        assert nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)

        path = tmp_path / f"{len(libraries)}.so"
        defines = [option for option in options if option.startswith("-D")]
        command = ["g++", "-shared", "-fPIC", "-ffp-contract=off", *defines, "-o", path, "-x", "c++", "-"]
        subprocess.run(command, input=ON_THE_HOST % (source, CALLS[name]), text=True, check=True)
        libraries.append(library := ctypes.CDLL(path))

        def launch(grid, block, arguments):
            words = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments]
            library.launch(*grid, *block, (ctypes.c_int64 * len(words))(*words))

        return launch

    class HostArrays:
        """Stands in for CuPy."""

        RawKernel, asnumpy = staticmethod(compile_both_ways), staticmethod(np.asarray)

        def __getattr__(self, name):
            return getattr(np, name)

    monkeypatch.setattr(cuda, "xp", HostArrays())
    monkeypatch.setattr(cuda, "_kernel", functools.cache(cuda._kernel.__wrapped__))
    monkeypatch.delattr(cpu, "copy")
    for name in ("xp", "render", "moments", "TARGET_DTYPES", "READS_IN_PLACE"):
        monkeypatch.setattr(cpu, name, getattr(cuda, name))
    with pipe.open(workers=1) as run:
        (actual,) = run
    assert libraries
    np.testing.assert_array_equal(actual["image"], expected["image"], strict=True)


@pytest.mark.parametrize("name", ["headrace.memory.cuda", "headrace.transforms.kernels.cuda"])
def test_every_name_and_keyword_that_we_use_is_in_cupy(name):
    module, checked = importlib.import_module(name), 0
    for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
        path = ast.unparse(node.func if isinstance(node, ast.Call) else node).split(".")
        if path[0] in ("cupy", "driver", "runtime", "xp") and all(part.isidentifier() for part in path):
            found = functools.reduce(getattr, path, module)
            for keyword in getattr(node, "keywords", ()):
                assert keyword.arg in found.__doc__, f"{'.'.join(path)} has no {keyword.arg}"
            checked += 1
    assert checked > 5


@pytest.mark.parametrize("context", [0, 77])
def test_selecting_a_device_restores_a_threads_context_but_never_selects_another_device(context, monkeypatch):
    from headrace.memory import cuda

    calls = []
    monkeypatch.setattr(cuda.driver, "ctxGetCurrent", lambda: context)
    monkeypatch.setattr(cuda.driver, "ctxSetCurrent", lambda to: calls.append(("context", to)))
    monkeypatch.setattr(cuda.runtime, "getDeviceCount", lambda: 2)
    monkeypatch.setattr(cuda.runtime, "free", lambda _: None)
    monkeypatch.setattr(cupy.cuda, "MemoryPool", object)
    monkeypatch.setattr(
        cupy.cuda, "Device", lambda at: SimpleNamespace(use=lambda: calls.append(("GPU", at)))
    )
    cuda.Cuda(1)
    assert calls == [("GPU", 1), ("context", context)][: 1 + bool(context)]
