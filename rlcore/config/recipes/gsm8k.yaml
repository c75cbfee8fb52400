# Qwen3-0.6B on grade-school maths (Cobbe et al., 2021). It wants a GPU.
defaults: [grpo]
model:
  path: Qwen/Qwen3-0.6B
data:
  train_files: {path: openai/gsm8k, name: main, split: train}
  val_files: {path: openai/gsm8k, name: main, split: test}
  prompt_template: |-
    {prompt}

    Work it out step by step. End with a line that holds only "#### " and the number, such as "#### 42".
  chat_template_kwargs: {enable_thinking: false}
  max_prompt_length: 512
reward:
  function: gsm8k
