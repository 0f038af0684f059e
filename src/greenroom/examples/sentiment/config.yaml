# distilgpt2 learns to finish the opening of a review on a positive note.
model: distilbert/distilgpt2
output_dir: run
steps: 30

data:
  train: openings.jsonl

# The reward is the probability that this classifier gives to POSITIVE.
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE

rollout:
  prompts: 8
  samples: 4
  max_new_tokens: 24
  window: 12 # a longer response pauses, and goes on in the next step
  stop: [".", "!"]

actor:
  lr: 3.0e-5
  kl_coef: 0.05 # holds the actor near its starting point, so that it goes on writing English
  kl_mode: reward

critic:
  lr: 5.0e-5
  epochs: 2 # the actor has 1
  warmup_steps: 3 # in which only the critic trains
