"""CPU limits, and GPUs as fakes of the `torch.cuda` functions that describe them."""

import os

import pytest
import ray
import torch

from tuner import device
from tuner.device import Device, count_usable_cpus, count_usable_gpus
from tuner.errors import BadInput
from tuner.execution import cluster
from tuner.execution.worker import Worker
from tuner.search.messages import WorkerConfig

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def install_gpus(monkeypatch):
    def install(*capabilities, architectures=CUDA_13_ARCHITECTURES):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Model {index}")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)

    yield install
    # Torch's defaults.
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def old_driver(monkeypatch):
    def get_device_capability(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", get_device_capability)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_cpu_count_follows_affinity():
    allowed_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed_cores)])
    try:
        assert count_usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed_cores)


def test_cpu_count_follows_the_smallest_cgroup_quota_and_slurm(tmp_path, monkeypatch):
    quotas = {"users": "450000", "users/me": "max", "users/me/shell": "800000", "other": "100000"}
    for cgroup, quota in quotas.items():
        (tmp_path / cgroup).mkdir()
        (tmp_path / cgroup / "cpu.max").write_text(f"{quota} 100000\n")
    (tmp_path / "cgroup").write_text("1:name=systemd:/other\n0::/users/me/shell\n")
    monkeypatch.setattr(device, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(device, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "16")
    assert count_usable_cpus() == 5
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert count_usable_cpus() == 3


def test_local_ray_gets_no_gpu_that_torch_cannot_use(old_driver, monkeypatch):
    init_options = {}
    monkeypatch.setattr(ray, "init", lambda address, **options: init_options.update(options))
    with cluster.connect_to_ray(use_gpus=True):
        assert init_options["num_gpus"] == count_usable_gpus() == 0


def test_worker_with_an_unusable_gpu_fails_with_the_cause(old_driver, monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [0])
    monkeypatch.setattr("tuner.execution.worker.keep_freed_memory", lambda: None)
    with pytest.raises(BadInput, match=r"cannot use GPU 0: The NVIDIA driver .* too old"):
        Worker.__new__(Worker).setup({}, WorkerConfig({}, str(tmp_path), {}, {}))


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((7, 5), CUDA_13_ARCHITECTURES),
        ((8, 9), CUDA_13_ARCHITECTURES),
        ((12, 1), CUDA_13_ARCHITECTURES),
        ((9, 0), ["sm_90a"]),
        ((12, 0), ["sm_90", "compute_90"]),
    ],
)
def test_gpu_with_compatible_kernels_is_selected(install_gpus, capability, architectures):
    install_gpus(capability, architectures=architectures)
    assert str(Device.select()) == "cuda bf16"


@pytest.mark.parametrize(
    ("capability", "architectures", "remedy"),
    [
        ((7, 0), CUDA_13_ARCHITECTURES, "cu126"),
        ((6, 1), ["sm_75", "compute_75"], "cu126"),
        ((12, 0), ["sm_50", "sm_90"], "a newer CUDA version"),
    ],
)
def test_gpu_without_kernels_is_refused(install_gpus, capability, architectures, remedy):
    install_gpus(capability, architectures=architectures)
    with pytest.raises(BadInput, match=f"no kernels for GPU 0, Model 0 .*{remedy}"):
        Device.select()
    assert not Device.select(gpu=False).is_cuda


def test_every_gpu_is_checked_before_ray_starts(install_gpus, monkeypatch):
    install_gpus((9, 0), (6, 1))
    init_calls = []
    monkeypatch.setattr(ray, "init", lambda address, **options: init_calls.append(options))
    with pytest.raises(BadInput, match="GPU 1, Model 1"), cluster.connect_to_ray(use_gpus=True):
        pass
    assert not init_calls
    with cluster.connect_to_ray(use_gpus=False):
        assert len(init_calls) == 1


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_fp32_operations_never_use_tf32(install_gpus, precision):
    """ODIN computes in fp32 under every `precision`."""
    install_gpus((9, 0))
    torch.backends.cuda.matmul.allow_tf32 = True
    Device.select(precision)
    assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"
