description: The paper's HH-RLHF decomposition on gemma-2-2b (section 5.4, appendix E), with three seeds.
parameters:
  out: tempbench-report
  seeds: [1, 2, 42]
steps:
  - cache: {model: gemma-2-2b, layer: 12, data: fineweb, sequences: 24000, context: 128}
  # k_win = 500 for the first three runs, and T-SAE again at its own paper's k = 20.
  - train: &paper {arch: [topk, tsae], k_pos: 500, d_sae: 18432, steps: 20000, seed: "${seeds}"}
  - train: {<<: *paper, arch: txc-base, window: 5, k_pos: 100}
  - train: {<<: *paper, arch: tsae, k_pos: 20}
  - eval: {suite: preference}
  - judge: {rubric: explain, limit: 20}  # the labels of Table 1
  - report: {out: "${out}"}
