"""What earlier calls and jobs took, and the guesses that follow from it. Losing it costs only efficiency."""
