"""The calls of Python and of other libraries that get out of the process, or only log, by their names."""

import csv
import io
import pickle
import queue
import re
import socket
from types import GeneratorType

WRITES, SENDS, STARTS = "writes to a file", "sends or receives something", "starts a process or a thread"
DRAWS, ACTS = "draws from an iterator or an open file", "acts on an environment"


def _table(names: str, what: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), what)


AUDIT_EVENTS = (
    _table("open os.rename os.remove os.mkdir os.rmdir os.link os.symlink os.truncate os.chmod os.utime", WRITES)
    | _table("sqlite3.connect", WRITES)
    | _table("socket.connect socket.bind socket.sendto socket.sendmsg socket.getaddrinfo os.kill os.killpg", SENDS)
    | _table("builtins.input builtins.breakpoint", "waits for input")
    | _table("subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.spawn", STARTS)
)
C_FUNCTIONS: dict[str, tuple[tuple[type | str, str | None], ...]] = {
    **dict.fromkeys(["write", "writelines", "truncate"], ((io.IOBase, WRITES), ("mmap", WRITES), ("posix", WRITES))),
    **dict.fromkeys(["read", "readline", "readlines", "readinto"], ((io.IOBase, DRAWS),)),
    **dict.fromkeys(["writerow", "writerows"], ((type(csv.writer(io.StringIO())), WRITES),)),
    **dict.fromkeys(["execute", "executemany", "executescript"], (("sqlite3", WRITES),)),
    **dict.fromkeys(["sendall", "recv", "recv_into"], ((socket.socket, SENDS),)),
    **dict.fromkeys(["put", "put_nowait", "get_nowait"], ((queue.SimpleQueue, SENDS),)),
    "send": ((socket.socket, SENDS), (GeneratorType, DRAWS)),
    "_exit": (("posix", "ends the process"),),
    "pwrite": (("posix", WRITES),),
    "dump": ((pickle.Pickler, None), ("_pickle.dump", WRITES)),
    "tofile": (("numpy", WRITES),),
    "imwrite": (("cv2", WRITES),),
    "serialize_file": (("safetensors", WRITES),),
}
"""Functions written in C, by name, with the class that each is a method of or its package. The first match counts.

A method is harmless if the replay itself has made its object, or if the table has ``None`` for what it does.
"""
PYTHON_FUNCTIONS = {
    ("torch.serialization", "save"): (WRITES, "f"),
    ("torch.jit._script", "save"): (WRITES, "f"),
    ("torch.jit._serialization", "save"): (WRITES, "f"),
    ("h5py._hl.group", "create_dataset"): (WRITES, None),
    ("h5py._hl.dataset", "__setitem__"): (WRITES, None),
    ("threading", "start"): (STARTS, None),
    ("multiprocessing.process", "start"): (STARTS, None),
    **{(module, name): (SENDS, "self") for module in ("queue", "multiprocessing.queues") for name in ("put", "get")},
    **{("multiprocessing.connection", name): (SENDS, "self") for name in ("send_bytes", "recv")},
}
"""Functions written in Python. One that names an argument is harmless if the replay itself has made that object."""
OF_LIBRARIES = _table("write writestr writelines addfile", WRITES) | _table("request send publish submit", SENDS)
"""The methods of any installed library's objects."""
KEEP_CACHES = ("importlib", "_frozen_importlib", "triton", "numba", "cupy", "torch._inductor", "torch.utils.cpp_ext")
"""What these write and start is none of the step's doing. Another dtype or batch size may need a new kernel."""
OF_METRICS = ("forward", "wrapped_func", "update", "compute", "reset")
"""The methods by which torchmetrics changes a metric's state."""

LOGS = re.compile(r"log|log_.*|add_.*|track|report_.*|set_tags?|alert|save|flush")
TRACKERS = (
    *("torch.utils.tensorboard", "tensorboardX", "wandb", "mlflow", "comet_ml", "clearml", "aim", "dvclive"),
    *("trackio", "swanlab", "lightning.fabric.loggers.csv_logs", "lightning_fabric.loggers.csv_logs"),
)
"""Of these modules and their classes, the functions whose names match ``LOGS``."""
LOGGER_CLASSES = {
    ("lightning.fabric.loggers.logger", "Logger"): LOGS,
    ("lightning_fabric.loggers.logger", "Logger"): LOGS,
    ("wandb.sdk.wandb_run", "Run"): LOGS,
    ("wandb.sdk.data_types.base_types.media", "Media"): re.compile("__init__"),  # it writes a temporary file
    ("tqdm.std", "tqdm"): re.compile("write|display|clear|update"),
    ("loguru._logger", "Logger"): re.compile("_log"),
}
"""With their subclasses. Nothing is imported for this."""
BELOW_THE_STEP = (
    *("torch._ops", "torch._library", "torch.library", "torch._tensor", "torch.storage", "weakref"),
    *(f"lightning_nanwatch.{part}" for part in ("base", "numerics", "state", "diagnosis", "replay.replay_pass")),
)
"""The modules that call kernels and finalizers, but no step."""
