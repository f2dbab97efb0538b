description: The runs that docs/synthetic.md sets beside the paper's figures.
parameters: {out: tempbench-report}
steps:
  - cache: {model: denoising}
  - train: {arch: [topk, tsae, tfa-pos], k_pos: [1, 8], steps: 10000}
  - train: {arch: txc-pro, k_pos: [1, 4], steps: 10000, batch_size: 256}
  - train: {arch: [stacked, txc-base], window: 5, k_pos: [1, 4], steps: 10000}
  - train: {arch: txc-base, window: 2, k_pos: [4, 10], steps: 10000}
  - train: {arch: topk, k_pos: 20, steps: 10000}
  - eval: {suite: denoising}
  - cache: {model: coupling, n_parents: 10}
  - train: {arch: [topk, stacked, tsae, tfa-pos, txc-base], k_pos: [1, 5], steps: 8000}
  - train: &pro {arch: txc-pro, window: 2, t_sample: 2, k_pos: [1, 5], steps: 8000, batch_size: 256}
  - train: {<<: *pro, k_pos: 5, reconstruction_weight: 2, seed: [1, 2, 42]}
  - train: {arch: topk, k_pos: 8, steps: 8000}
  - eval: {suite: coupling}
  - cache: {model: coupling, n_parents: 5}
  - train: {arch: [topk, txc-base], k_pos: 1, steps: 8000}
  - train: {arch: topk, k_pos: 1, steps: 8000, tied_init: false, seed: [1, 2, 42]}
  - eval: {suite: coupling}
  - report: {out: "${out}"}
