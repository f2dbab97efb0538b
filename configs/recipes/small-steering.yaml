description: The backtracking study on two cores. It shows the pipeline, not the paper's effects.
parameters:
  out: tempbench-report
  model: smollm2-135m-instruct
  traces: shipped:traces.jsonl
  cohort: shipped:cohort.jsonl
steps:
  - cache: {model: "${model}", layer: 10, data: python-docs, sequences: 300}
  - train: {arch: [topk, txc-base], d_sae: 512, steps: 1000, batch_size: 128, warmup_steps: 100}
  - steer:
      study: backtracking
      data: ${traces}
      cohort: ${cohort}
      magnitudes: [-16, -4, 0, 4, 16]
      max_tokens: 64
  - report: {out: "${out}"}
