name: line
task: task.py:Line
params:
  copy: {grid: [0, 1]}  # changes nothing, so the trials' curves must be equal whatever befalls one of them
  lr: 0.002
  batch_size: 5
loop:
  epochs: 8
search:
  scheduler: none
