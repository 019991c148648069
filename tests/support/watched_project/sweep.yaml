name: watched
task: train.py:train
metric: val/accuracy
params:
  lr: {loguniform: [1e-5, 1e-1]}
  encoder:
    choice:
      - organisation/multilingual-sentence-encoder-a-distilled-uncased-large-v2
      - organisation/multilingual-sentence-encoder-b-distilled-uncased-large-v2
      - organisation/multilingual-sentence-encoder-c-distilled-uncased-large-v2
      - organisation/multilingual-sentence-encoder-d-distilled-uncased-large-v2
      - organisation/multilingual-sentence-encoder-e-distilled-uncased-large-v2
      - organisation/multilingual-sentence-encoder-f-distilled-uncased-large-v2
  optimizer: {choice: [sgd, adam]}
  momentum: {uniform: [0, 0.99], when: {optimizer: sgd}}
  noise: {uniform: [0, 1]}
loop: {epochs: 8}
search: {trials: 24, concurrency: 1, retries: 0}
