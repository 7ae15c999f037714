"""Routes and rollouts: what an inference engine chose for each token. Needs numpy only."""
