from teamster.cli import main

main()
