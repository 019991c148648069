name: starter
task: task.py:MyTask        # relative to this file
task_args: {points: 3000}   # passed to the task's constructor
metric: val/loss
mode: min

params:                     # what the task sees as hp; the loop reads lr, weight_decay and batch_size
  lr: {loguniform: [1e-4, 1e-1]}
  weight_decay: {choice: [0, 0.01, 0.1, 1]}
  hidden: {logint: [8, 256]}
  dropout: {uniform: [0, 0.3]}
  batch_size: 64

loop:
  epochs: 32

search:
  trials: 24                # raise it and run again to extend the search
  sampler: tpe              # random, grid, sobol, tpe
  scheduler: promote        # promote, asha, median, none
  confirm: {top: 2, seeds: 3}   # rerun the best on fresh seeds, for a winner with error bars

resources:
  workers: 1                # per trial; more than one trains with DDP
  cpus: 1                   # per worker
  gpus: 0                   # per worker; a fraction packs trials onto one GPU
