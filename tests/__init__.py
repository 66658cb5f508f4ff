"""A regular package, so that a package called `tests` in some image cannot take its place."""
