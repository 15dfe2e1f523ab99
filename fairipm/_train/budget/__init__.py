"""Training to a budget. docs/method.md has the whole method on a page, under the same names."""
