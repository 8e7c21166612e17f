"""Makes `python -m tilewright` the `tilewright` command."""

from tilewright._cli.app import main

main()
