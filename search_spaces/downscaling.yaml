# Elevation at four times the resolution, on a grid that ships with matplotlib: a minute or two on two cores.
# For your own grids, add task_args.path=grids.npz task_args.variables=NAME.
name: downscaling
task: downscaling
metric: val/rmse
mode: min

params:
  network: {choice: [residual, unet]}
  width: {choice: [16, 32]}
  blocks: {int: [1, 2]}
  levels: 1
  gradient_weight: {uniform: [0, 1]}
  lr: {loguniform: [1e-3, 1e-2]}
  weight_decay: {loguniform: [1e-3, 1]}
  batch_size: 16

loop:
  epochs: 16
  steps_per_epoch: 30
  clip_norm: 1
  schedule:
    - {kind: linear, steps: 20}
    - {kind: cosine}

search:
  trials: 12
  grace: 2
  seed: 0
