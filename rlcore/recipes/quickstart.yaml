# Teaches a 135M model to pick the right count out of a word problem, in minutes on two CPU cores.
defaults: [grpo]
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: rlcore.recipes.word_problems:train
  val_files: rlcore.recipes.word_problems:validation
  train_batch_size: 4
reward:
  function: exact
rollout:
  max_new_tokens: 4
optim:
  lr: 2e-5
  lr_decay_style: linear
trainer:
  total_steps: 30
  test_freq: 0
