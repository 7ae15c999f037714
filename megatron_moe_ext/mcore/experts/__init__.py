"""The routers' hook, and the parts of a micro-batch that replay and count routes."""
