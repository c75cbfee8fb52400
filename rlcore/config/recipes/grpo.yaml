# GRPO. Give it model.path, data.train_files and reward.function.
advantage: grpo
loss: clipped
data:
  train_batch_size: 32
rollout:
  n: 8
  max_new_tokens: 512
optim:
  lr: 1e-6
trainer:
  test_freq: 20
  save_freq: 100
