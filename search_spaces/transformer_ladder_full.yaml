# A ladder for GPUs, from 1.6 million parameters to a target of 100 million on four of them. It has never been run.
# Add task_args.text=corpus.txt. The target reads 1.3 billion characters, so give it 400 MB of text or more.
name: transformer_ladder_full
task: transformer
task_args:
  split: [0.99, 0.005]
metric: val/loss
mode: min

params:
  layers: 8
  head_size: 64
  lr: {loguniform: [5e-4, 5e-2]}
  weight_decay: {loguniform: [3e-3, 0.3]}
  batch_size: 128
  window: 512

loop:
  epochs: 10
  mup: {width: 128}
  precision: bf16
  compile: true
  clip_norm: 1
  schedule:
    - {kind: linear, steps: 250}
    - {kind: linear}
  full_train: false

ladder:
  steps:
    - {width: 128, loop.steps_per_epoch: 250, search.trials: 32}
    - {width: 192, loop.steps_per_epoch: 375}
    - {width: 256, loop.steps_per_epoch: 500}
    - {width: 512, loop.steps_per_epoch: 1000, resources.workers: 2}
  target: {width: 1024, loop.steps_per_epoch: 2000, resources.workers: 4}

search:
  trials: 16
  sampler: sobol
  scheduler: none  # Only trials that finish inform the prediction.
  seed: 0

resources:
  workers: 1
  cpus: 1
  gpus: 1
