description: All four read-out suites on pythia-70m, from a folder of files, in under an hour on a CPU.
parameters:
  data: null
  out: tempbench-report
  seeds: 42
steps:
  - cache: {model: pythia-70m-deduped, layer: 1-5, data: "${data}/corpus.jsonl", sequences: 3000}
  - train: &small
      arch: [topk, tsae, mlc, txc-base]
      d_sae: 2048
      steps: 1500
      batch_size: 512
      lr: 1.0e-3
      warmup_steps: 100
      seed: ${seeds}
  - train: {<<: *small, arch: txc-pro, batch_size: 128}
  - eval: {suite: probing, data: "${data}/ag_news.jsonl", label_column: label_name, per_class: 760}
  - eval: {suite: probing, data: "${data}/europarl.jsonl", label_column: language, per_class: 80}
  - eval:
      suite: probing
      data: ${data}/amazon_sentiment.jsonl
      text_column: prompt
      label_column: target
      per_class: 100
  - eval: {suite: probing, data: "${data}/winogrande.jsonl", layout: winogrande, per_class: 200}
  - eval: {suite: probing, data: "${data}/wsc.jsonl", layout: wsc-target}
  - eval: {suite: preference, data: "${data}/hh_rlhf_harmless_test.jsonl", pairs: 150}
  - eval: {suite: backtracking, data: "${data}/backtracking_traces.jsonl"}
  - eval: {suite: misalignment, data: "${data}/em_rollouts.jsonl"}
  - report: {out: "${out}"}
