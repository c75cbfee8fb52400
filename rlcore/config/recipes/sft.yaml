# Supervised training. Give it model.path and data.train_files.
source: supervised
advantage: constant
loss: cross_entropy
data:
  train_batch_size: 32
  truncation: error
optim:
  lr: 1e-5
  lr_warmup_steps_ratio: 0.03
  lr_decay_style: cosine
  min_lr_ratio: 0.1
trainer:
  test_freq: after_each_epoch
  save_freq: 500
