"""Release 0.1.0's ``Listener``, whose methods take the run first. ``guard/listener.py`` has today's."""

from typing import Any

from lightning_nanwatch.guard.listener import Update

__all__ = ["Listener", "Update"]


class Listener:
    def before_step(self, run: Any, record: Any) -> None: ...

    def before_batch(self, run: Any, record: Any, patches: Any) -> None: ...

    def after_backward(self, run: Any) -> None: ...

    def wants_norms(self, run: Any) -> bool:
        return False

    def before_update(self, run: Any, update: Update) -> None: ...

    def after_update(self, run: Any, update: Update) -> None: ...

    def after_step(self, run: Any, record: Any, *, passed: bool) -> None: ...

    def evaluation_ended(self, run: Any) -> None: ...

    def training_ended(self, run: Any) -> None: ...
