from ansorlite.cli.main import main

main()
