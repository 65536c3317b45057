from metaschedule.cli import main

main()
