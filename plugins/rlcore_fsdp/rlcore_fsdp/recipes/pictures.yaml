# Teaches SmolVLM-256M to name the colour of the shape on the left of a picture, in minutes on two CPU cores.
defaults: [grpo]
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  processor_kwargs:  # one small tile, of 16 tokens
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train_files: rlcore_fsdp.recipes.pictures:train
  val_files: rlcore_fsdp.recipes.pictures:validation
  train_batch_size: 8
reward:
  function: exact
rollout:
  max_new_tokens: 3
optim:
  lr: 1e-5
trainer:
  total_steps: 12
  test_freq: 4
  save_freq: 0
