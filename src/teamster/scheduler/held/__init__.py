"""Large results, which stay on their workers until someone needs them."""
