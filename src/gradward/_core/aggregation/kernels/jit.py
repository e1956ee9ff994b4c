"""Turns IR into machine code for this processor, and runs it on torch's own threads."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from gradward._base.torch_compat import native_library
from gradward._core.aggregation.kernels.emitter import Machine

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_COMPILING = threading.Lock()


@functools.cache
def processor() -> tuple[str, str]:
    """The name and the feature list that LLVM knows this processor by."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every system; the name implies them there.
        return llvm.get_host_cpu_name(), ""


@functools.cache
def machine() -> Machine:
    features = processor()[1].split(",")
    if "+avx512f" in features:
        return Machine(64, 32, converts_half=True)
    if "+avx" in features:
        return Machine(32, 16, converts_half="+f16c" in features)
    arm = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    return Machine(16, 32 if arm else 16, converts_half=arm)


@dataclass(frozen=True)
class Kernel:
    """One compiled kernel, which can run on any number of threads."""

    engine: Any  # Owns the machine code.
    address: int

    def run(self, job: Sequence[int], threads: int) -> None:
        """Work through `job` on that many threads. The caller keeps alive what the job points to."""
        shared = np.array([0, 0, *job], dtype=np.int64)
        parallel = _openmp()
        if threads == 1:
            _ENTRY(self.address)(shared.ctypes.data)
        elif parallel is not None:
            parallel(self.address, shared.ctypes.data, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(_ENTRY(self.address), [shared.ctypes.data] * threads))


def compile_kernel(source: str) -> Kernel:
    name, features = processor()
    with _COMPILING:
        target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=name, features=features, opt=2, jit=True
        )
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        # The IR is already vectorised and unrolled. The full optimiser would only add seconds.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        engine = llvm.create_mcjit_compiler(module, target)
        engine.finalize_object()
        return Kernel(engine, engine.get_function_address("run"))


@functools.cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """The entry to the OpenMP pool that torch uses, where it has one.

    That pool spins for a while after each torch operation, so threads of our own would fight it for cores.
    """
    try:
        parallel = ctypes.CDLL(native_library()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
