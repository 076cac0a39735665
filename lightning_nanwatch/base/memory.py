"""How much memory is free. Running out on the host cannot be caught, so it has to be foreseen."""

import os
import re
from pathlib import Path

import torch

# The limit, the use, and the entry of memory.stat for the page cache that counts as use but can be given back.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_ASSUMED_FREE = 4 * 2**30


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return free_host_bytes()


def has_room_beside_a_step(device: torch.device, size: int) -> bool:
    """Whether the device is known to have room for its peak use so far, plus twice ``size``."""
    if device.type != "cuda":
        return False
    return free_bytes(device) > torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device) + 2 * size


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has available and what each cgroup above this process has left."""
    available = _read_number(root / "proc/meminfo", "MemAvailable:")
    try:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if available is None else available * 1024
    except (AttributeError, ValueError, OSError):
        free = _ASSUMED_FREE
    for controller, path in re.findall(r"^\d+:(|memory):/*(.*)", _read(root / "proc/self/cgroup"), re.MULTILINE):
        limit_file, use_file, cache_key = _CGROUP_FILES[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controller / group
            limit, used = _read_number(folder / limit_file), _read_number(folder / use_file)
            if limit is not None and used is not None:
                free = min(free, limit - used + (_read_number(folder / "memory.stat", cache_key) or 0))
    return max(free, 0)


def _read_number(file: Path, key: str = "") -> int | None:
    found = re.search(rf"^\s*{key}\s*(\d+)", _read(file), re.MULTILINE)
    return int(found[1]) if found else None


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
