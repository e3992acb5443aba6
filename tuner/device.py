"""The CPUs and GPUs that a process can use, and the precision in which it computes."""

import contextlib
import ctypes
import math
import os
import platform
import re
import resource
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
import torch

from tuner.errors import BadInput

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# Builds for CUDA 13 have no kernels below this compute capability. The CUDA 12.6 build has.
MIN_CUDA_13_CAPABILITY = 7, 5
# Parameters of glibc's `mallopt`.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    dtype: torch.dtype

    @classmethod
    def select(cls, precision: str = "auto", gpu: bool = True) -> "Device":
        """Selecting a GPU turns TF32 off for the process, so that fp32 keeps all its bits."""
        is_cuda = gpu and torch.cuda.is_available()
        if is_cuda:
            check_gpu(0)
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False
        return cls(torch.device("cuda" if is_cuda else "cpu"), _select_dtype(precision, is_cuda))

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    def synchronize(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize()

    def release_memory(self) -> None:
        """Wait for a GPU, and free its cached memory, which only one stream could reuse."""
        if self.is_cuda:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def get_peak_memory(self) -> int:
        """The maximum number of bytes that this process has held on the device."""
        if self.is_cuda:
            return torch.cuda.max_memory_reserved()
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        """On a CPU this shares the array's memory, so that a node keeps one copy of the data."""
        with warnings.catch_warnings(action="ignore"):  # The array is read-only, and stays so.
            return torch.from_numpy(array).to(self.torch_device)

    def __str__(self) -> str:
        dtype_names = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
        return f"{self.torch_device.type} {dtype_names[self.dtype]}"


def count_usable_cpus() -> int:
    """The cores that CPU affinity, cgroup quotas and a Slurm allocation leave to this process."""
    # joblib reads the affinity and the root cgroup, which is where a container sees its quota.
    limits = [joblib.cpu_count(), *_read_nested_cpu_quotas()]
    slurm_cpu_count = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if slurm_cpu_count.isdecimal():
        limits.append(int(slurm_cpu_count))
    return max(1, min(limits))


def count_usable_gpus() -> int:
    """`device_count` alone also counts GPUs whose driver is too old for this torch build."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def check_gpu(index: int) -> None:
    """Raise `BadInput` unless torch can run kernels on the visible GPU `index`."""
    try:
        capability = torch.cuda.get_device_capability(index)
    except (RuntimeError, AssertionError) as error:  # A CPU-only build raises the second.
        raise BadInput(
            f"torch {torch.__version__} cannot use GPU {index}: {error} "
            "(check the NVIDIA driver and CUDA_VISIBLE_DEVICES, or set resources.gpus to 0)."
        ) from None
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or any(_is_compatible(name, capability) for name in architectures):
        return
    remedy = "Install a torch build for a newer CUDA version."
    if capability < MIN_CUDA_13_CAPABILITY:
        remedy = "Install PyTorch's CUDA 12.6 build (cu126) of torch and torchvision."
    major, minor = capability
    raise BadInput(
        f"torch {torch.__version__} has no kernels for GPU {index}, "
        f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor}); "
        f"it has {', '.join(architectures)}. To hide that GPU, set CUDA_VISIBLE_DEVICES. {remedy}"
    )


def is_out_of_memory(error: BaseException) -> bool:
    """The CUDA runtime, cuBLAS and cuDNN allocate outside torch, and raise other classes."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    messages = "CUDA error: out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED"
    return isinstance(error, RuntimeError) and any(text in str(error) for text in messages)


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel, only to fault them in again.

    This lasts for the process, so it is for processes that only train.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_MMAP_MAX, 0)


def _select_dtype(precision: str, is_cuda: bool) -> torch.dtype:
    """`auto` avoids emulated bf16, which is slower than fp16 on a GPU and than fp32 on a CPU."""
    if precision != "auto":
        return torch.float32 if precision == "fp32" else torch.bfloat16
    if is_cuda:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def _is_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    """Binary code (`sm_86`) runs within its major version, PTX (`compute_86`) on any later GPU."""
    kind, _, version = architecture.partition("_")
    compiled_capability = divmod(int(re.sub(r"\D", "", version)), 10)
    if kind == "sm" and compiled_capability[0] != capability[0]:
        return False
    return compiled_capability <= capability


def _read_nested_cpu_quotas() -> list[int]:
    """The quotas, in cores, of this process's cgroup v2 and its ancestors, as systemd sets them."""
    if not PROCESS_CGROUP_FILE.exists():
        return []
    quotas = []
    for cgroup in map(Path, re.findall(r"^0::/(.*)$", PROCESS_CGROUP_FILE.read_text(), re.M)):
        for ancestor in [cgroup, *cgroup.parents]:
            quota_file = CGROUP_ROOT / ancestor / "cpu.max"
            if not os.access(quota_file, os.R_OK):
                continue
            quota, period = quota_file.read_text().split()
            if quota != "max":
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas
