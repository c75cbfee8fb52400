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
  train_batch_size: 3
  prompt_key: null
  answer_key: null
  messages_key: null
  prompt_format: auto
  system_prompt: null
  prompt_template: null
  chat_template: null
  chat_template_kwargs: {}
  max_prompt_length: null
  truncation: error
rollout:
  name: native
  colocate: true
  workers: null
  n: 8
  max_new_tokens: 512
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  stop: []
  stop_token_ids: []
  max_restarts: 3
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
  kl_coef: 0.0
  aggregation: token-mean
  max_logprob_gap: auto
  kl_estimator: k3
  kl_in: loss
  kl_target: null
  kl_horizon: 10000
  entropy_coef: 0.0
  old_logprobs: trainer
  routing_replay: null
  filter_groups: null
  max_refills: 10
optim:
  lr: 0.01
  lr_warmup_steps: null
  lr_warmup_steps_ratio: 0.03
  lr_decay_style: cosine
  min_lr_ratio: 0.1
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  clip_grad: 1.0
engine:
  name: megatron
  max_tokens_per_micro_batch: auto
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 1
  virtual_pipeline_model_parallel_size: 1
  layers_per_stage: []
  context_parallel_size: 1
  expert_model_parallel_size: 2
  expert_tensor_parallel_size: 1
  activation_checkpointing: false
  param_offload: false
  optimizer_offload: false
  compile: true
  transformer_engine: auto
  fp8: null
  fp8_recipe: blockwise
  moe_router_dtype: fp32
  moe_aux_loss_coeff: 0.0
  moe_router_bias_update_rate: 0.0
  mtp_loss_scaling_factor: 0.0
correction:
  importance: null
  cap: 2.0
  reject: null
  bounds:
  - 0.5
  - 2.0
reference:
  colocate: true
  workers: null
  engine: {}
teacher:
  colocate: true
  workers: null
  engine: {}
  path: null
critic:
  colocate: true
  workers: null
  engine: {}
  path: null
  optim: {}
  clip: 0.5
  warmup_steps: 0
reward_model:
  colocate: true
  workers: null
  engine: {}
  path: null
trainer:
  total_steps: 4
  total_epochs: 1
  seed: 0
  output_dir: run
  deterministic: false
  test_freq: after_each_epoch
  val_before_train: true
  samples_per_step: 256
  save_episodes: false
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
  name: megatron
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
  name: supervised
sampler:
  name: shuffled
agent:
  name: single_turn
reward:
  name: function
  function: null
  weights: null
  timeout_s: 60.0
  workers: auto
advantage:
  name: constant
loss:
  name: cross_entropy
versions:
  python: 3.11.7
  torch: 2.13.0+cpu
  transformers: 5.27.1
  rlcore: 0.1.0
  rlcore-algos: 0.1.0
  rlcore-fsdp: 0.1.0
  rlcore-megatron: 0.1.0
  rlcore-sglang: 0.1.0
  rlcore-vllm: 0.1.0
