from tilewright._cli.app import main

main()
