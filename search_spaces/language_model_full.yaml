# A word-level LSTM of 10 million parameters, for GPUs and a corpus of a million words or so.
# Add task_args.text=train.txt, and task_args.val_text and task_args.test_text if the corpus comes split.
name: language_model_full
task: language_model
task_args: {unit: word}
metric: val/perplexity
mode: min

params:
  budget: 1e7
  layers: {int: [1, 2]}
  embedding_ratio: {uniform: [0.2, 1]}
  tied: true
  input_dropout: {uniform: [0, 0.8]}
  layer_dropout: {uniform: [0, 0.6], when: {layers: 2}}
  output_dropout: {uniform: [0, 0.8]}
  lr: {loguniform: [5e-4, 1e-2]}
  weight_decay: {loguniform: [1e-3, 1]}
  batch_size: 64
  window: 70

loop:
  epochs: 200
  steps_per_epoch: 200
  clip_norm: 1
  schedule:
    - {kind: linear, steps: 100}
  average: {after: 10, at_latest: 150}
  stop: {patience: 30}
  max_batches: {full_train: 20}

search:
  trials: 128
  sampler: tpe
  grace: 8
  confirm: {top: 3, seeds: 3}
  seed: 0

resources:
  workers: 1
  cpus: 1
  gpus: 1
