# Float16 on a GPU without native bfloat16, such as a T4 or V100: at the first overflow that float32 does not share,
# the failing layers go to float32 and the rest stays fast. On a CPU, Lightning takes 16-mixed to mean bfloat16.
trainer:
  precision: 16-mixed
  callbacks+:
    - class_path: lightning_nanwatch.NanWatch # supplies whatever is not listed below
    - class_path: lightning_nanwatch.PrecisionFallback
      init_args:
        to: layers
        patience: 1
    - class_path: lightning_nanwatch.AdamEpsTuner # also lowers eps, which NanWatch alone does not
