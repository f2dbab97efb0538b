description: The misalignment study on two cores, with the dictionaries of small-steering and your LoRA.
parameters:
  out: tempbench-report
  model: smollm2-135m-instruct
  adapter:
  messages: python-docs
steps:
  - cache: {model: "${model}", layer: 10, data: python-docs, sequences: 300}
  - train: {arch: [topk, txc-base], d_sae: 512, steps: 1000, batch_size: 128, warmup_steps: 100}
  - steer:
      study: misalignment
      adapter: ${adapter}
      data: ${messages}
      messages: 32
      candidates: 3
      survivors: 2
      finalists: 2
      screen_alpha: 30
      screen_rollouts: 1
      strength_alphas: [-30, 30]
      strength_rollouts: 1
      magnitudes: [-100, -30, 0, 30, 100]
      extension: [-200, 200]
      rollouts: 1
      cohort_rollouts: 4
      max_tokens: 32
  - report: {out: "${out}"}
