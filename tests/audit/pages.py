"""Data for audits, and a reader of their pages."""

from base64 import b64decode
from html.parser import HTMLParser

import numpy as np
from sklearn.linear_model import LogisticRegression

from fairipm.audit import AuditReport
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(1200)
SEX = np.take(["f", "m"], GROUP)
F, M = GROUP == 0, GROUP == 1
AGE = np.where(X[:, 1] > 1, "old", "young")
MODEL = LogisticRegression().fit(X, Y)
PROBA = MODEL.predict_proba(X)[:, 1]
QUICK = {"n_resamples": 20, "random_state": 0}
BOOSTING = {"max_iter": 15, "n_jobs": 1, "random_state": 0}


class Page(HTMLParser):
    """A page's text by section, the rows of its tables, its tags and its figures."""

    def __init__(self, report):
        super().__init__()
        self.report, self.html = report, report._repr_html_()
        self.sections, self.rows, self.tags, self.figures = {}, [], set(), []
        self._tag = self._heading = None
        self._in_cell = False
        self.feed(self.html)
        self.sections = {name: " ".join(text.split()) for name, text in self.sections.items()}
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]
        self.text, self.found = " ".join(self.sections.values()), self.sections["Summary"]

    def handle_starttag(self, tag, attrs):
        self._tag = tag
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True
        if tag == "img":
            self.figures.append(b64decode(dict(attrs)["src"].split("base64,")[1]).decode())

    def handle_endtag(self, tag):
        self._tag, self._in_cell = None, self._in_cell and tag not in ("td", "th")

    def handle_data(self, data):
        if self._tag == "h2":
            self._heading, self.sections[data] = data, ""
        elif self._heading:
            self.sections[self._heading] += data + " "
            if self._in_cell:
                self.rows[-1][-1] += data

    def row(self, first):
        return next(row[1:] for row in self.rows if row[0] == first)


def audit(y_pred, groups=SEX, y=None, **params):
    params = QUICK | params
    return Page(AuditReport.from_predictions(y, y_pred, sensitive_features=groups, **params))


def audit_model(model, groups=SEX, X=X, y=Y, **params):
    params = QUICK | params
    return Page(AuditReport.from_estimator(model, X, y, sensitive_features=groups, **params))


def decisions(**counts):
    """Return decisions and groups, given each group's (number selected, number of rows)."""
    selected = np.concatenate([np.arange(n) < k for k, n in counts.values()]).astype(int)
    return selected, np.repeat(list(counts), [n for _, n in counts.values()])


def rates_sentence(rate, group, base_rate, base):
    return (
        f"{rate:.1%} of “{group}” are selected, against {base_rate:.1%} of “{base}”. That is an "
        f"impact ratio of {rate / base_rate:.3f}."
    )
