# Tune small, run large: searches the rate at four sizes, then trains one of twice the last's width and length.
# A few CPU-minutes. The target passes over the default corpus about twice; a longer one would overfit it.
name: transformer_ladder
task: transformer
task_args:
  split: [0.8, 0.15]  # With less validation text, the seed moves the loss by as much as a better rate does.
metric: val/loss
mode: min

params:
  layers: 2
  lr: {loguniform: [4e-3, 0.12]}
  weight_decay: 0.1
  batch_size: 16
  window: 32

loop:
  epochs: 2
  mup: {width: 32}
  clip_norm: 1
  schedule:
    - {kind: linear, steps: 50}
    - {kind: linear}
  eval_batch_size: 64
  full_train: false

ladder:
  steps:
    - {width: 32, loop.steps_per_epoch: 100, search.trials: 8}
    - {width: 48, loop.steps_per_epoch: 150}
    - {width: 64, loop.steps_per_epoch: 200}
    - {width: 96, loop.steps_per_epoch: 300}
  target: {width: 192, loop.steps_per_epoch: 600}

search:
  trials: 6
  sampler: sobol
  scheduler: none  # Only trials that finish inform the prediction.
  seed: 0
