"""Training to a budget. docs/method.md has the whole method on a page.

Besides the words defined there, the code uses these:

- A *pair* is two cells, of which one may be only so far ahead of the other.
- A *place* is one segment of one column of scores, and its *anchor* is where training pulls on it.
- A *line* is a pair at all its places, and so a row of the table of comparisons. It has one slack.
- *Pulls* are a priced sum of comparisons, as a factor on each cell's rate at each place.
"""
