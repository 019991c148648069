name: starter
command: [python, train.py, --epochs, "{epochs}", --seed, "{seed}"]   # runs in this file's folder, with no shell
metric: val/loss
metrics:                    # patterns over its output; the n-th val/loss is epoch n
  train/loss: 'train loss (\S+)'
  val/loss: 'val loss (\S+)'

params:                     # added to the command as --lr=0.01 --hidden=64
  lr: {loguniform: [1e-4, 1e-1]}
  hidden: {logint: [8, 256]}

loop:
  epochs: 32

search:
  trials: 24                # raise it and run again to extend the search
  sampler: tpe              # random, grid, sobol, tpe
  confirm: {top: 2, seeds: 3}   # rerun the best on fresh seeds, for a winner with error bars

resources:
  gpus: 0                   # per worker; a fraction packs trials onto one GPU
