description: A per-token SAE against a temporal crosscoder on pythia-70m, in minutes on a CPU.
parameters:
  out: tempbench-report
steps:
  - cache: {model: pythia-70m-deduped, layer: 3, data: python-docs, sequences: 1200}
  - train:
      arch: [topk, txc-base]
      d_sae: 1024
      steps: 1000
      batch_size: 384
      lr: 1.0e-3
      warmup_steps: 100
  - eval: {suite: core, sequences: 20}
  - eval: {suite: probing, data: python-docs, group_column: file, per_class: 50}
  - eval: {suite: features, sequences: 200}
  - report: {out: "${out}"}
