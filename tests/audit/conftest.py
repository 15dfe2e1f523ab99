import pytest

from fairipm.audit import _figures


@pytest.fixture(autouse=True)
def drawn(request, monkeypatch):
    """Collect the axes of the figures. Rendering them is slow, so a test must ask for `svg`."""
    axes = []
    if "svg" not in request.fixturenames:
        monkeypatch.setattr(_figures, "_source", lambda ax: axes.append(ax) or "base64,")
    return axes


@pytest.fixture
def svg():
    pass
