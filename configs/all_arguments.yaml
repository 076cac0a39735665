# Each callback with all its arguments, at their defaults. Copy what you need.
trainer:
  callbacks+:
    - class_path: lightning_nanwatch.NanDetector
      init_args:
        on_incident: raise # raise, stop or warn; beside a callback with a remedy, when the remedies give up
        replay: true # false if the step has side effects that Python cannot see, as in a C extension
        save: report # none, report, or replay, which also writes the weights and the failed batch
        dirpath: null # a path or an fsspec URL; null is nanwatch/ in the log directory
    - class_path: lightning_nanwatch.StepSkipper
      init_args:
        max_consecutive: null # give up at this many failed steps in a row; null goes on while other steps may train
        spike_sigma: null # such as 6, to skip loss spikes and gradient spikes of that many standard deviations
        hold_schedulers: false # true keeps per-step schedulers from counting a skipped step
    - class_path: lightning_nanwatch.SampleFilter
      init_args:
        max_share: 0.25 # give up when more than this share of the recent samples is bad
        id_key: null # the field of the batch that identifies a sample; null is its index in the dataset
    - class_path: lightning_nanwatch.PrecisionFallback
      init_args:
        to: auto # auto, bf16, fp32 or layers
        patience: 2 # steps that fail in 16 bits and are finite in a wider dtype...
        window: 100 # ...within this many steps
    - class_path: lightning_nanwatch.AdamEpsTuner
      init_args:
        adapt: true # false raises eps where needed, but only advises to lower it
    - class_path: lightning_nanwatch.Rollback
      init_args:
        every_n_steps: null # how often to take a snapshot; null is often at first, then more rarely
        max_rollbacks: 3
        max_host_gb: null # for the whole node; null is a fifth of what is free
        lower_rate: true # after a divergence, cap the learning rate
        on_divergence: auto # for one that stays finite: auto (roll back once the model is lost), rollback, warn or ignore
    - class_path: lightning_nanwatch.OperatorRepair
      init_args: {} # it takes none
    - class_path: lightning_nanwatch.GradNormLogger
      init_args:
        every_n_steps: null # null is the Trainer's log_every_n_steps
        norm_type: 2.0 # 1 or more, or .inf
        include: null # glob patterns, such as ["encoder.*"]; quote any that begin with *
        exclude: null
        max_layers: 48 # about how many get a curve; null for all
        per_layer: all # or tensorboard, to keep those curves from the other loggers
    - class_path: lightning_nanwatch.NumericsLogger
      init_args:
        every_n_steps: null
        include: null
        exclude: null
        max_layers: 48
        side_pass: false # true gets a compiled model's activations from a second, uncompiled pass
        per_layer: all
    - class_path: lightning_nanwatch.NanWatch # adds nothing here, since every part is listed above
      init_args:
        without: [] # names of parts to leave out, such as [NumericsLogger]
        per_layer: all # for both loggers
