# Teaches a 135M model to pick the right count out of a word problem, in minutes on two CPU cores.
defaults: [grpo]
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: rlcore.config.recipes.word_problems:train
  val_files: rlcore.config.recipes.word_problems:validation
  train_batch_size: 8
reward:
  function: exact
rollout:
  max_new_tokens: 3
  temperature: 1.3  # at 1, a run can settle on a wrong habit within a few steps
optim:
  lr: 1e-5
trainer:
  total_steps: 24
  test_freq: 0
  save_freq: 0
