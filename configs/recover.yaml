# For a long run that nobody watches: roll a finite divergence back as soon as it is seen, stop sooner on bad data,
# and keep per-layer curves out of W&B and MLflow.
trainer:
  callbacks+:
    - class_path: lightning_nanwatch.NanWatch
      init_args:
        per_layer: tensorboard
    - class_path: lightning_nanwatch.Rollback
      init_args:
        on_divergence: rollback
        max_rollbacks: 5
    - class_path: lightning_nanwatch.SampleFilter
      init_args:
        max_share: 0.1
