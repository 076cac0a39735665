"""How much memory is free. Running out on the host cannot be caught, so it has to be foreseen."""

import os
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
    """Whether the device is known to hold that much more than it ever has, twice over."""
    if device.type != "cuda":
        return False
    return free_bytes(device) > torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device) + 2 * size


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has available and what each cgroup above this process has left."""
    available = _entry(root / "proc/meminfo", "MemAvailable:")
    found = [_free_elsewhere() if available is None else available * 1024]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            limit, used, cache = _CGROUP_FILES[controller]
            group = Path(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controller / each for each in (group, *group.parents)):
                most, now = _text(folder / limit).strip(), _text(folder / used).strip()
                if most.isdigit() and now.isdigit():
                    found.append(int(most) - int(now) + (_entry(folder / "memory.stat", cache) or 0))
    return max(min(found), 0)


def _free_elsewhere() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_FREE


def _entry(file: Path, key: str) -> int | None:
    return next((int(line.split()[1]) for line in _text(file).splitlines() if line.split()[:1] == [key]), None)


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
