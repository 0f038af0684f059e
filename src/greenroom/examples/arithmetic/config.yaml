# SmolLM2 gets better at one-step word problems. `greenroom eval config.yaml` gives the score that it starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: run
steps: 24

data:
  train: train.jsonl # from make_problems.py
  eval: eval.jsonl
  template: "{question} Answer in one short sentence."

reward: math

rollout:
  prompts: 8
  samples: 4
  max_new_tokens: 48
  window: 40 # only the longest responses pause: a critic this young has little to tell them
  temperature: 0.7 # more right answers to learn from in the first steps
  stop: ["\n"]

actor:
  lr: 2.0e-5
  positive_lm_coef: 1.0 # a right answer teaches all of its tokens, also those of earlier windows

critic:
  lr: 3.0e-4
  minibatches: 4

advantage:
  lam: 1.0
  whiten: false

eval:
  temperature: 1.0 # 0 gives the greedy score
