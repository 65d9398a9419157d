"""How each result was made: the driver's part in recording that, and reading it back."""
