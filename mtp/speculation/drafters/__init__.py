"""The built-in drafters. They use only what `docs/extending.md` offers to any other."""
