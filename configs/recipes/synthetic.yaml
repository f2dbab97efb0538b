description: The headline runs of both synthetic benches, in minutes on a CPU, with no download.
parameters: {out: tempbench-report}
steps:
  - cache: {model: denoising}
  - train: {arch: topk, k_pos: 8, steps: 10000}
  - train: {arch: txc-base, window: 2, k_pos: 10, steps: 10000}
  - eval: {suite: denoising}
  - cache: {model: coupling, n_parents: 10}
  - train: {arch: topk, k_pos: [1, 8], steps: 8000}
  - train: {arch: txc-base, k_pos: 1, steps: 8000}
  - eval: {suite: coupling}
  - cache: {model: coupling, n_parents: 5}
  - train: {arch: [topk, txc-base], k_pos: 1, steps: 8000}
  - eval: {suite: coupling}
  - report: {out: "${out}"}
