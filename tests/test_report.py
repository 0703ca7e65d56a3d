import base64
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot

from qiskit_qnn import QNNRegressor, crossval
from qiskit_qnn.cli.report import write_grid_report, write_training_report
from qiskit_qnn.errors import StorageError
from tests.experiments.test_crossval import X, quick, y
from tests.plots.test_grid import example
from tests.plots.test_models import AWKWARD

WORDS = {"title": "<script>a</script> é", "facts": {"<i>": '"><script src=x>'}}


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.texts, self.captions = set(), [], []
        self.feed(Path("page.html").read_text(encoding="utf-8"))
        assert not self.tags & {"script", "link", "i", "b"}
        assert {WORDS["title"], "<i>", WORDS["facts"]["<i>"]} <= set(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            source = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            assert base64.b64decode(source).startswith(b"\x89PNG")
            self.captions.append(dict(attributes)["alt"])

    def handle_data(self, data):
        self.texts.append(data)


def test_a_classifiers_page_holds_every_picture():
    labels = np.array(AWKWARD)[y]
    model = quick(backend="sampled", validation_fraction=0.2).fit(X, labels)
    figures = pyplot.get_fignums()
    write_training_report("page.html", model, X, labels, labels, model.predict(X), **WORDS)
    # The matrix, the boundary, four curves and the circuit.
    assert len(Page().captions) == 7
    assert pyplot.get_fignums() == figures


@pytest.mark.parametrize(("is_tested", "n_pictures"), [(True, 4), (False, 2)])
def test_a_regressors_page_has_only_the_pictures_that_apply(is_tested, n_pictures):
    rows, targets = X[:, :1], X[:, 2:]
    model = QNNRegressor(backend="exact", max_steps=3, validation_fraction=0).fit(rows, targets)
    held_out = (targets, model.predict(rows)) if is_tested else (None, None)
    write_training_report("page.html", model, rows, targets, *held_out, **WORDS)
    assert len(Page().captions) == n_pictures


def test_a_picture_that_fails_leaves_a_note_and_the_others(caplog):
    rows = X[:, :2] * [1, 0]
    model = quick(validation_fraction=0).fit(rows, y)
    write_training_report("page.html", model, rows, y, None, None, **WORDS)
    page = Page()
    assert len(page.captions) == 2
    assert "two features that vary" in "".join(page.texts) and "left out" in caplog.text


@pytest.mark.slow
def test_a_paid_models_page_submits_no_job(ibm_server):
    model = quick().fit(X, y).set_params(backend="ibm")
    write_training_report("page.html", model, X, y, y, y, **WORDS)
    assert "tile" in Page().captions[-1]
    assert ibm_server.requests["describe_device"] and not ibm_server.requests["submit"]


def test_a_grids_page_holds_the_table_and_a_picture_for_each_key():
    write_grid_report("page.html", example(), **WORDS)
    page = Page()
    assert len(page.captions) == 3
    assert {*AWKWARD, "0.700 ± 0.100", "<b>broke", "best"} <= set(page.texts)


def test_a_grid_of_one_setting():
    table = crossval(quick(), X, y, folds=2, baselines=False)
    write_grid_report("page.html", table, **WORDS)
    assert len(Page().captions) == 1
    with pytest.raises(StorageError, match="Can't write"):
        write_grid_report("page.html/inside.html", table, **WORDS)
