# Qwen2.5-VL-3B on geometry problems with diagrams (Geometry3K; Lu et al., 2021). It wants GPUs.
defaults: [grpo]
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
data:
  train_files: {path: hiyouga/geometry3k, split: train}
  val_files: {path: hiyouga/geometry3k, split: test}
  val_overlap: drop
  prompt_key: problem
  prompt_template: |-
    {prompt}

    Work it out step by step, and put the final answer in \boxed{}.
  max_prompt_length: 1024
reward:
  function: math
rollout:
  max_new_tokens: 2048
engine:
  activation_checkpointing: true
