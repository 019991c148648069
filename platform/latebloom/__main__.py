from latebloom.cli.main import main

main()
