# ReTool: the model runs Python while it reasons, and only its answer is rewarded. Give it model.path and
# data.train_files.
defaults: [grpo]
loss: {name: dual_clip, clip_high: 0.28, cap: 10}
agent:
  name: tool
  tools: [python]
  max_turns: 8
  max_tool_output_chars: 2000
data:
  system_prompt: 'Solve the problem. Run Python code wherever it helps, and put your final answer in \boxed{}.'
reward:
  function: math
rollout:
  max_new_tokens: 8192
trainer:
  stall_timeout_s: 1800
