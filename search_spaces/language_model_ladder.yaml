# Model size against amount of training, for `latebloom scale fit`: a few CPU-minutes.
# Every run has its own whole schedule, and the longest passes over the default corpus about twice.
name: language_model_ladder
task: language_model
metric: val/loss
mode: min

params:
  budget: {grid: [3000, 6000, 12000, 24000, 48000]}
  embedding_ratio: 0.5
  lr: 1e-2
  batch_size: 16
  window: 32

loop:
  epochs: 2
  steps_per_epoch: {grid: [100, 200, 400, 800]}
  clip_norm: 1
  schedule:
    - {kind: linear, steps: 10}
    - {kind: cosine}
  full_train: false

search:
  trials: 20
  sampler: grid
  scheduler: none
