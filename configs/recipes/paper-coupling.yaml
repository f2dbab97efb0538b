description: The paper's Coupling grid and its (p_B, n_parents) sweep (section 4), with three seeds.
parameters:
  out: tempbench-report
  steps: 8000
  sweep_steps: 20000
  seeds: [1, 2, 42]
steps:
  - cache: {model: coupling, n_parents: [10, 5]}
  - train: &grid
      arch: [topk, tsae, tfa-pos, txc-base]
      k_pos: [1, 2, 3, 4, 5, 6, 7, 8]
      seed: ${seeds}
      steps: ${steps}
  - train: {<<: *grid, arch: stacked, window: [2, 5]}
  - train: {<<: *grid, arch: txc-pro, window: [2, 5], t_sample: 2}
  - train: {<<: *grid, arch: txc-base, window: [2, 4, 6, 8, 10, 12], k_pos: [1, 2, 3]}
  - eval: {suite: coupling}

  # The eight regimes of the authors' sweep, which compares TopK with TXC-base at T = 5.
  - cache: {model: coupling, p_B: 0.5, n_parents: [2, 5, 8, 10]}
  - train: &sweep {<<: *grid, arch: [topk, txc-base], steps: "${sweep_steps}"}
  - eval: {suite: coupling}
  - cache: {model: coupling, p_B: 0.3, n_parents: [5, 8]}
  - train: *sweep
  - eval: {suite: coupling}
  - cache: {model: coupling, p_B: 0.2, n_parents: 8}
  - train: *sweep
  - eval: {suite: coupling}
  - cache: {model: coupling, p_B: 0.1, n_parents: 5}
  - train: *sweep
  - eval: {suite: coupling}
  - report: {out: "${out}"}
