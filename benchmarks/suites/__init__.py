"""One benchmark a module, each with `figures(workspace) -> Iterator[Figure]`."""
