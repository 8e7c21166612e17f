"""What every layer uses: errors, results, grid arithmetic, digests, redaction, formatting and checks of values."""
