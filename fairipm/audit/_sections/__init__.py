"""What each section of the page says, so that its template has only to lay it out.

Labels stay plain values here, and the templates escape them.
"""
