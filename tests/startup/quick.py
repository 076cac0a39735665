"""Takes out costs that every process of the tests would pay, and that no test is about."""

import atexit
import functools
import gc


def collect_less():
    """Full collections over the objects of torch and Lightning are 40% of a process that only imports them.

    The young generations, on which a replay's confinement relies, are collected as often as ever.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def freeze_survivors():
    """From now on ``gc.collect()`` and ``gc.get_objects()`` pass over what is alive now."""
    gc.collect()
    gc.freeze()


def read_entry_points_once():
    """Each new Trainer reads the metadata of all installed packages."""
    from lightning.fabric.utilities import registry

    if hasattr(registry, "entry_points"):
        registry.entry_points = functools.cache(registry.entry_points)


def on_a_roomy_stack(function, *args, **kwargs):
    """Since 3.11, Python maps and unmaps memory whenever a call crosses the end of a 16 KB chunk of frames.

    This frame asks for just over 1 MB, and so gets a chunk of 2 MB, in which all frames above it have room.
    """
    return function(*args, **kwargs)


on_a_roomy_stack.__code__ = on_a_roomy_stack.__code__.replace(co_stacksize=2**17)
