from fairveil.runner.cli.main import main

main()
