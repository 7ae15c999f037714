"""Other trainers' function names and batch layouts. docs/trainers.md shows their use."""
