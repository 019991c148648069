name: starter
task: train.py:train        # relative to this file
metric: val/loss            # a name that the module gives self.log

params:                     # what the function sees as trial.params
  lr: {loguniform: [1e-4, 1e-1]}
  hidden: {logint: [8, 256]}

loop:
  epochs: 32                # validations; the function sees it as trial.horizon

search:
  trials: 24                # raise it and run again to extend the search
  sampler: tpe              # random, grid, sobol, tpe
  confirm: {top: 2, seeds: 3}   # rerun the best on fresh seeds, for a winner with error bars

resources:
  gpus: 0                   # per worker; a fraction packs trials onto one GPU
