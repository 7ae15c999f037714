"""The sizes of a model's routes, and how each family's config states them."""
