# Wide networks on random patches, for GPUs and years of grids.
# Add task_args.path=grids.npz task_args.variables=NAME, and task_args.static and task_args.mask if there are any.
name: downscaling_full
task: downscaling
metric: val/rmse
mode: min

params:
  network: {choice: [residual, unet]}
  width: {choice: [64, 96, 128]}
  blocks: {int: [2, 6]}
  levels: {int: [1, 2], when: {network: unet}}
  patch: {choice: [16, 32]}
  mae_weight: {loguniform: [0.01, 3]}
  gradient_weight: {loguniform: [0.01, 3]}
  lr: {loguniform: [1e-4, 3e-3]}
  weight_decay: {loguniform: [1e-3, 1]}
  batch_size: 64

loop:
  epochs: 100
  steps_per_epoch: 500
  clip_norm: 1
  precision: bf16
  schedule:
    - {kind: linear, steps: 500}
    - {kind: cosine}
  eval_batch_size: 16
  max_batches: {full_train: 20}

search:
  trials: 96
  sampler: tpe
  grace: 4
  confirm: {top: 3, seeds: 3}
  seed: 0

resources:
  workers: 1
  cpus: 2
  gpus: 1
