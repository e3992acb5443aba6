"""The memory that this process may use. Decoding processes import this, so it avoids torch."""

import os
import re
import resource
from pathlib import Path

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# By the controller field of /proc/self/cgroup, for cgroup v2 and v1: the mount and the file.
LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def read_memory_limit() -> int:
    """The least of the physical memory, the cgroups' limits and `ulimit -d`, in bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_read_cgroup_limits()]
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if data_limit != resource.RLIM_INFINITY:
        limits.append(data_limit)
    return min(limits)


def _read_cgroup_limits() -> list[int]:
    if not PROCESS_CGROUP_FILE.exists():
        return []
    limits = []
    entries = re.findall(r"^\d+:(memory|):/(.*)$", PROCESS_CGROUP_FILE.read_text(), re.M)
    for controller, cgroup in entries:
        mount, filename = LIMIT_FILES[controller]
        for ancestor in [Path(cgroup), *Path(cgroup).parents]:
            limit_file = CGROUP_ROOT / mount / ancestor / filename
            if not os.access(limit_file, os.R_OK):
                continue
            limit = limit_file.read_text().strip()
            if limit != "max":
                limits.append(int(limit))
    return limits
