"""From counts, routes and log-probs to findings. Arrays in, findings out."""
