"""Every attribute of a ``transformers.Trainer`` that is replaced, and why. No other file here patches the Trainer.

A ``TrainerCallback`` sees no batch and no loss, and cannot keep an update from happening.
"""

from lightning_nanwatch.base.patches import PatchTable

_REASONS = {
    # For as long as the Trainer lives
    "trainer.train": "begin and end a run, also after an exception",
    "trainer.evaluation_loop": "guard an evaluation, during training or by itself",
    # For one call of train
    "trainer._prepare_for_training": "start the guard, once the model, the optimizer and the scheduler are ready",
    "trainer._finalize_training": "check the weights, and give the summary before the loggers close",
    "trainer.log": "the loss is the mean over the steps that were applied, and NaN if there was none",
    # Which samples a batch holds
    "trainer._run_epoch": "know the epoch and its length",
    "trainer.get_resumed_dataloader": "tap the loader that skips the batches before a checkpoint",
    "trainer.get_batch_samples": "leave known bad samples out, before the step's tokens are counted",
    # A training step
    "trainer.training_step": "record, check and retry it. The last micro-batch's includes the update",
    "trainer.compute_loss": "catch a forward pass that raises; another precision",
    "trainer.accelerator.backward": "see each loss; in a replay, leave out the scaler",
    "trainer._clip_grad_norm": "it has been done with the update",
    "trainer._get_grad_norm": "likewise",
    "trainer.callback_handler.on_pre_optimizer_step": "likewise",
    "trainer.optimizer.step": "likewise",
    "trainer._maybe_log_save_evaluate": "log our values, once the Trainer has counted the step",
    "trainer.current_gradient_accumulation_steps": "in a replay, as the step saw it",
    # An evaluation step
    "trainer.prediction_step": "record, check and retry it",
    # Checkpoints
    "trainer._save_checkpoint": "rescue first, refuse a non-finite state, and add ours if anything has happened",
    "trainer.callback_handler.on_save": "callbacks do not hear of a checkpoint that was refused",
}
PATCHES = PatchTable(_REASONS)
wrap, replace = PATCHES.wrap, PATCHES.replace
