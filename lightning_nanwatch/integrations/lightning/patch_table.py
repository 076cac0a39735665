"""Every attribute of Lightning's that is replaced for a while, and why. No other file here patches anything.

No callback hook can keep an update from happening or run a step again, and one that a subclass overrides is lost.
A path begins with the kind of object that it starts from.
"""

from lightning_nanwatch.base.patches import PatchTable

_REASONS = {
    # From setup to teardown
    "trainer._nanwatch": "the one session that all our callbacks share",
    "trainer.strategy.setup": "watch the loaders, before anything starts to iterate them",
    "trainer.strategy.on_exception": "leave, after ModelCheckpoint's last save and before the loggers close",
    "trainer.strategy.teardown": "leave",
    "trainer._checkpoint_connector.restore_callbacks": "give NanWatch's parts the state that has their names",
    "trainer.fit_loop.run": "keep bad samples out of the learning rate finder, which takes the callbacks away",
    "trainer.fit_loop.on_run_start": "start the guard, once the model and the optimizers exist",
    "trainer.fit_loop.on_run_end": "check the weights before ModelCheckpoint's last save",
    "loop._on_evaluation_start": "start the guard, and check the weights before they are evaluated",
    "loop._on_predict_start": "start the guard",
    "loop._on_evaluation_end": "let the ranks compare notes, before a checkpoint is saved",
    "loop._on_predict_end": "let the ranks compare notes",
    "launcher.get_extra_results": "send a spawned process's incidents to its parent",
    # Which samples a batch holds
    "trainer.fit_loop.setup_data": "take the taps off the loaders again",
    "trainer.fit_loop._load_combined_loader_states": "tap the loaders, just before they are first iterated",
    "trainer.fit_loop.epoch_loop.on_run_start": "tap the loaders for a new epoch",
    "trainer.fit_loop.epoch_loop.advance": "see a batch as it was collated",
    "loop.reset": "tap the loaders of an evaluation",
    "loop._evaluation_step": "see a batch as it was collated, and its index",
    "loop._predict_step": "see a batch as it was collated, and its index",
    "loaders._flattened": "the taps",
    # A training step
    "trainer.fit_loop.epoch_loop.automatic_optimization.run": "enclose a batch, after its hooks and before schedulers",
    "trainer.fit_loop.epoch_loop.manual_optimization.run": "the same, in manual optimization",
    "trainer.strategy.training_step": "catch a forward pass that raises",
    "trainer.should_stop": "a stop that only a replay asks for is taken back",
    "trainer.strategy.backward": "see each loss; in a replay, leave out the scaler and the callbacks",
    "trainer.strategy.optimizer_step": "catch a dropped update; in a replay, leave the update out",
    "trainer.precision_plugin.post_backward": "measure gradients before any hook can clip them",
    "trainer.precision_plugin._clip_gradients": "the check: after unscaling and the hooks, before clipping",
    "trainer.fit_loop.epoch_loop.update_lr_schedulers": "hold the schedulers of a dropped step",
    "trainer._logger_connector.on_batch_end": "undo what hooks made of a dropped batch, before it is logged",
    "hooks.on_train_batch_end": "give the hooks the batch that the output belongs to",
    "hooks.on_validation_batch_end": "the same, in validation",
    "trainer.fit_loop.min_epochs": "should_stop is ignored until it is reached",
    "trainer.fit_loop.epoch_loop.min_steps": "likewise",
    "trainer._logger_connector.update_train_step_metrics": "log our values on the row of the user's",
    "logger.log_metrics": "likewise",
    "plugin.clip_gradients": "a plugin that a fallback has made clips for a fused optimizer, as the user's did",
    # An evaluation step
    "trainer.strategy.validation_step": "record, check and retry it",
    "trainer.strategy.test_step": "likewise",
    "trainer.strategy.predict_step": "likewise",
    "results.update_metrics": "see the values of self.log",
    "trainer._logger_connector.epoch_end_reached": "keep the states from which metrics are computed",
    "trainer._logger_connector.on_batch_start": "stop that, if another dataloader follows",
    # Checkpoints
    "checkpoint._save_topk_checkpoint": "rescue first, and keep the older file if the new one is refused",
    "checkpoint._save_last_checkpoint": "likewise",
    "checkpoint.on_exception": "likewise, without a rescue",
    "checkpoint._save_checkpoint": "know which writes are ModelCheckpoint's, and remember the good files",
    "trainer.strategy.save_checkpoint": "test what is about to be written",
    # A replay or a retry
    "optimizer.step": "no weight moves in a replay",
    "optimizer._on_before_step": "count a manual step of a replay without the profiler",
    "optimizer._on_after_step": "likewise",
    "progress.completed": "global_step and the epoch, as the step saw them",
    "progress.processed": "the epoch, likewise",
    "progress.ready": "the batch's position, from which Lightning tells whether it accumulates",
    "progress.is_last_batch": "likewise",
    "module._current_fx_name": "self.log takes its defaults from it, and refuses to work without it",
    "plugin.train_step_context": "another precision",
    "plugin.val_step_context": "likewise",
    "plugin.test_step_context": "likewise",
    "plugin.predict_step_context": "likewise",
}
PATCHES = PatchTable(_REASONS)
wrap, replace = PATCHES.wrap, PATCHES.replace
