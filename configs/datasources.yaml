# Hub datasets that `--data` knows by name. Each is streamed, and needs no loading script.
#   path, name, data_dir, data_files, split   as for datasets.load_dataset
#   columns                                   the source's own name for a column that we ask for
sources:
  fineweb:
    path: HuggingFaceFW/fineweb
    name: sample-10BT
  bad-medical-advice:
    path: cfierro/personality-qs-bad-medical-advice
    columns: {text: messages}
