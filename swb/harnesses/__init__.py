"""How swb appears inside each coding harness."""
