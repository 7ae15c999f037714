"""The training-time planner, which picks replicas for the spare slots. Arrays in, arrays out."""
