model:
  path: base
  trust_remote_code: false
  dtype: auto
  max_length: null
  lora_rank: 0
  lora_alpha: 32.0
  lora_targets: []
data:
  train_files: rows.jsonl
  val_files: null
  train_batch_size: 2
  prompt_key: null
  answer_key: null
  messages_key: null
  prompt_format: auto
  system_prompt: null
  prompt_template: null
  chat_template: null
  chat_template_kwargs: {}
  max_prompt_length: null
  truncation: drop
rollout:
  name: native
  colocate: true
  workers: null
  n: 4
  max_new_tokens: 8
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  stop: []
  stop_token_ids: []
  max_sequences: 512
  memory_fraction: 0.7
  max_cache_tokens: null
  compile: true
  cuda_graphs: true
val:
  n: 1
  max_new_tokens: null
  temperature: 0.0
  top_k: 0
  top_p: 1.0
algorithm:
  mini_batch_size: null
  epochs: 1
  kl_coef: 0.1
  aggregation: token-mean
  max_logprob_gap: auto
optim:
  lr: 0.01
  lr_warmup_steps: null
  lr_warmup_steps_ratio: 0.0
  lr_decay_style: constant
  min_lr_ratio: 0.0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  clip_grad: 1.0
engine:
  name: fsdp
  max_tokens_per_micro_batch: auto
  compile: true
  activation_checkpointing: false
  fsdp_size: null
  ulysses_sequence_parallel_size: 1
  param_offload: false
  optimizer_offload: false
reference:
  colocate: true
  workers: null
trainer:
  total_steps: 4
  total_epochs: 1
  seed: 0
  output_dir: run
  deterministic: false
  test_freq: 20
  val_before_train: true
  samples_per_step: 256
  save_episodes: true
  logger:
  - console
  project_name: rlcore
  experiment_name: null
  profile_steps: []
  profile_ranks:
  - 0
  save_freq: 2
  stop_after_step: null
  resume_mode: auto
  checkpoint_dir: null
  max_ckpt_to_keep: null
  keep_every: 0
  keep_best: false
checkpoint:
  name: dcp
  save_contents:
  - model
  - optimizer
  - extra
  load_contents: null
device:
  name: cpu
  peak_tflops: null
launcher:
  name: inline
source:
  name: rollout
sampler:
  name: shuffled
agent:
  name: single_turn
reward:
  name: function
  function: reward.py
  weights: null
  timeout_s: 60.0
  workers: 0
advantage:
  name: grpo
  eps: 1.0e-06
loss:
  name: clipped
  clip_low: 0.2
  clip_high: 0.2
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  transformers: 5.27.1
  rlcore: 0.1.0
  rlcore-fsdp: 0.1.0
