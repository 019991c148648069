# Division mod 31 with a one-layer transformer: a minute or two on two cores. `make demo` runs this.
name: grokking
task: grokking
metric: val/accuracy
mode: max

params:
  operation: x/y
  modulus: 31
  train_fraction: 0.6
  layers: 1
  width: 48
  operator_token: false
  lr: {loguniform: [4e-3, 2e-2]}
  weight_decay: {loguniform: [0.2, 2]}

loop:
  epochs: 48
  steps_per_epoch: 40
  eval_batch_size: 1024
  schedule:
    - {kind: linear, steps: 10}
    - {kind: constant, steps: 1270}
    - {kind: cosine, end: 0.1}    # at a constant rate, a model that has grokked keeps falling back

search:
  trials: 12
  seed: 0

resources:
  workers: 1
  cpus: 1
