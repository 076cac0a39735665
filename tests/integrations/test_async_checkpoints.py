import threading

import torch
from kit import Toy, batches, fit
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from lightning_nanwatch import NanWatch


def test_a_late_write_holds_the_values_that_were_tested():
    has_ended = threading.Event()

    class Late(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            has_ended.wait(30)
            super().save_checkpoint(*args, **kwargs)

    saver = ModelCheckpoint(every_n_train_steps=5)
    callbacks = saver, LambdaCallback(on_train_end=lambda *_: has_ended.set()), NanWatch()
    fit(Toy(), batches(), *callbacks, plugins=[AsyncCheckpointIO(Late())], enable_checkpointing=True)
    fit(at_the_time := Toy(), batches()[:5])
    stored = torch.load(saver.best_model_path)["state_dict"]
    torch.testing.assert_close(stored, at_the_time.state_dict(), rtol=0, atol=0)
