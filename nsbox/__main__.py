from nsbox.cli.main import main

main()
