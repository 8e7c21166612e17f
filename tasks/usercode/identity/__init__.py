"""What identifies a task. Start with `fingerprint`. `format_1` has the rule of the first checkpoint format."""
