# GRPO for DeepSeek-V3 on GSM8K, on 32 nodes of eight 80 GB GPUs. NOT YET RUN AT THIS SIZE.
# It needs rlcore-vllm and a Ray cluster. The engine reads the published FP8 files, but the rollout must hold bf16
# weights to take its updates: give model.path a bf16 copy, which `rlcore export FOLDER OUT` writes.
defaults: [gsm8k]
model:
  path: deepseek-ai/DeepSeek-V3
launcher: {name: ray, address: auto, workers: 256}
data:
  train_batch_size: 512
engine:
  name: megatron
  tensor_model_parallel_size: 4
  pipeline_model_parallel_size: 8
  layers_per_stage: [9, 8, 8, 8, 7, 7, 7, 7]  # the first three are dense
  expert_model_parallel_size: 32
  activation_checkpointing: true
  param_offload: true
  optimizer_offload: true
rollout: {name: vllm, tensor_parallel_size: 32, max_new_tokens: 2048}
algorithm:
  routing_replay: rollout
