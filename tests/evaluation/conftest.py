import pytest


@pytest.fixture
def quick_charts(monkeypatch):
    """Charts are drawn whole, but their margins are not fitted, which takes two more passes."""
    from matplotlib.figure import Figure

    save = Figure.savefig

    def save_as_is(figure, file, *, bbox_inches=None, **options):
        figure.set_layout_engine(None)
        save(figure, file, **options)

    monkeypatch.setattr(Figure, "savefig", save_as_is)
