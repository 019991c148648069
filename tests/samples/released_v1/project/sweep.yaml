name: sweep
task: released_task.py:Untyped
params:
  lr: {loguniform: [1e-3, 2e-1]}
  gain: {choice: [1.0, 2.0]}
  batch_size: 8
loop:
  epochs: 4
  average: {at_latest: 1}
  stop: {patience: 3}
search:
  trials: 16
  scheduler: promote
  sampler: tpe
  confirm: {top: 2, seeds: 2}
  concurrency: 1
