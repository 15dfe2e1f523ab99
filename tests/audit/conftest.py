import pytest

from fairipm.audit._chart import Chart


@pytest.fixture
def drawn(monkeypatch):
    """Collect the points of each chart's curves."""
    charts, line = {}, Chart.line

    def record(chart, x, y, style, every=None):
        if every is not None:
            charts.setdefault(chart, []).append((x, y))
        line(chart, x, y, style, every or 1)

    monkeypatch.setattr(Chart, "line", record)
    return charts
