# A small character-level transformer on Python's reference manual: a minute or two on two cores.
# For your own text, add task_args.text=corpus.txt. Under loop.mup, the best rate also serves a wider model.
name: transformer
task: transformer
metric: val/bits_per_token
mode: min

params:
  width: 64
  layers: 2
  lr: {loguniform: [2e-3, 6e-2]}
  weight_decay: {loguniform: [1e-3, 0.3]}
  batch_size: 16
  window: 32

loop:
  epochs: 16
  steps_per_epoch: 50
  mup: {width: 32}
  clip_norm: 1
  schedule:
    - {kind: linear, steps: 50}
    - {kind: linear}
  max_batches: {full_train: 16}

search:
  trials: 12
  grace: 2
  seed: 0
