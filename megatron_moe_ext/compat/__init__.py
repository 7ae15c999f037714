"""Other trainers' function names and batch layouts."""
