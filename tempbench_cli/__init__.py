"""The `tempbench` command. A command imports its stage when it runs, so that help is quick."""
