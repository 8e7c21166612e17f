"""Users' code: importing it, fingerprinting it, shipping it to workers, and observing the files that it uses."""
