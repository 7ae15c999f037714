"""What the dispatcher need not exchange or wait for, once the routes are known in advance."""
