from tempbench_cli.app import main

main()
