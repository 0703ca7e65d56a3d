import pytest
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    """It is rendered afterwards, which is when Matplotlib trips over text."""
    figure = Figure(layout="constrained")
    yield figure.add_subplot()
    figure.draw_without_rendering()
