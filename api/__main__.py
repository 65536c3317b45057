from metaschedule.cli.app import main

main()
