"""What the simulators share when a user's own records drive them: reading exports, and splitting them by time."""
