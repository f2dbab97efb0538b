description: Every experiment of the paper. Start with --dry-run, which checks access and totals the cost.
parameters:
  out: tempbench-report
  questions: shipped:questions.jsonl
steps:
  - run: {recipe: paper-denoising, out: "${out}"}
  - run: {recipe: paper-coupling, out: "${out}"}
  - run: {recipe: paper-probing, out: "${out}"}
  - run: {recipe: paper-preference, out: "${out}"}
  - run: {recipe: paper-autointerp, out: "${out}"}
  - run: {recipe: paper-backtracking, out: "${out}"}
  - run: {recipe: paper-misalignment, out: "${out}", questions: "${questions}"}
