# The paper's model on division mod 97, with little data: which regulariser groks, and how soon? For GPUs.
name: grokking_full
task: grokking
metric: val/accuracy
mode: max

params:
  operation: x/y
  modulus: 97
  train_fraction: 0.3
  lr: {loguniform: [3e-4, 3e-3]}
  weight_decay: {loguniform: [0.01, 3]}
  decay_toward: {choice: [zero, initial]}
  dropout: {choice: [0, 0.1]}
  weight_noise: {choice: [0, 0.01]}
  update_noise: {choice: [0, 1]}

loop:
  epochs: 1000
  steps_per_epoch: 100
  eval_growth: 1.02
  eval_batch_size: 8192
  schedule:
    - {kind: linear, steps: 10}
  stop: {target: 0.999}

search:
  trials: 128
  sampler: sobol
  grace: 111
  seed: 0

resources:
  workers: 1
  cpus: 1
  gpus: 0.25                      # the model is small, so four trials share a GPU
