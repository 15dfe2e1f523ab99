"""The rule, and the exact unfairness of some predictions under it."""
