import io

import pytest
import torch

import replaycompact as rc

pyplot = pytest.importorskip("matplotlib.pyplot")
pyplot.switch_backend("agg")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def drawn(errors, unmeasured=0, **options):
    buffer = rc.ReplayBuffer(len(errors) + unmeasured + 1)
    for count, given in ((len(errors), torch.as_tensor(errors)[None]), (unmeasured, None)):
        if count:
            buffer.extend(*[torch.zeros(1, count)] * 5, td_error=given)
    ax = buffer.plot(**options)
    ax.figure.savefig(io.BytesIO(), dpi=30)
    pyplot.close(ax.figure)
    return ax


def test_few_rows_are_dots_on_the_given_axes():
    ax = pyplot.subplots()[1]
    assert drawn([2.0, -8.0, 0.0], 1, ax=ax) is ax
    measured, unmeasured = (dots.get_offsets().tolist() for dots in ax.collections)
    assert (measured, unmeasured) == ([[3, 2], [2, 8], [1, 1]], [[0, 8]])
    assert "1 at or near 0" in ax.get_legend().get_texts()[0].get_text()


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e30])
def test_a_million_rows_are_all_counted_in_few_cells(scale):
    mesh, marks = drawn(torch.rand(900_000) * scale, 100_000).collections
    assert mesh.get_array().sum() == 900_000
    assert mesh.get_array().size <= 10_000 and len(marks.get_offsets()) <= 100


def test_an_empty_buffer_gives_empty_axes():
    ax = drawn([])
    assert ax.get_title().startswith("0 of 1 rows") and not ax.collections


def test_a_figure_is_not_axes():
    with pytest.raises(TypeError, match="ax is a Figure"):
        drawn([1.0], ax=pyplot.Figure())
