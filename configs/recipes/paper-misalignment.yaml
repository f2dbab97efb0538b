description: The paper's emergent-misalignment study (section 5.3, appendix D).
# The paper does not give the steps or every sparsity. Those follow its authors' code, or the defaults.
parameters:
  out: tempbench-report
  model: qwen2.5-7b-instruct
  adapter: andyrdt/Qwen2.5-7B-Instruct_bad-medical
  # This project's own questions. The paper asks the eight of Betley et al. (2025): give their file.
  questions: shipped:questions.jsonl
  steps: 25000
  seeds: [1, 42]
steps:
  - cache: {model: "${model}", layer: 15, data: bad-medical-advice, sequences: 6000}
  - train: &shared {arch: sae-arditi, d_sae: 32768, steps: "${steps}", seed: "${seeds}"}
  - train: {<<: *shared, arch: [tsae, txc-pro]}
  - train:
      <<: *shared
      arch: txc-base
      k_pos: 25
      resample_every: 500
      aux_weight: 0.125
      dead_threshold: 128000
  - steer: {study: misalignment, adapter: "${adapter}", questions: "${questions}"}
  - eval: {suite: misalignment}
  - report: {out: "${out}"}
