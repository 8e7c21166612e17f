"""Workers as Ray actors, and the connection to Ray. No other package imports Ray."""
