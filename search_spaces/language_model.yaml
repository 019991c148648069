# A small character-level LSTM on Python's reference manual: a minute or two on two cores.
# For your own text, add task_args.text=corpus.txt.
name: language_model
task: language_model
metric: val/bits_per_token
mode: min

params:
  budget: 5e4
  embedding_ratio: {loguniform: [0.125, 1]}
  tied: {choice: [true, false]}
  output_dropout: {uniform: [0, 0.2]}
  lr: {loguniform: [2e-3, 4e-2]}
  weight_decay: {loguniform: [1e-3, 0.3]}
  batch_size: 32
  window: 32

loop:
  epochs: 16
  steps_per_epoch: 50
  clip_norm: 1
  schedule:
    - {kind: linear, steps: 20}
    - {kind: cosine}
  max_batches: {full_train: 16}

search:
  trials: 12
  grace: 2
  seed: 0
