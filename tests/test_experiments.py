"""The published experiments, in their quick modes."""

import digits
import journal
import pytest
import sparse_gcn

pytestmark = pytest.mark.usefixtures("float32")


def test_journal(tmp_path):
    slopes = journal.main(tmp_path, quick=True)
    assert slopes["mean aggregation", 1] == pytest.approx(-0.5, abs=0.15)
    assert slopes["max aggregation", 1] == pytest.approx(-1, abs=0.15)  # In d = 1, the gap to the end of the interval.
    assert (tmp_path / "journal.png").exists()


def test_sparser_graphs_are_further_from_the_limit(tmp_path):
    dense, sparser, sparsest = sparse_gcn.main(tmp_path, quick=True).values()
    assert (dense < sparser).all() and (sparser < sparsest).all()


def test_digits_learned_on_small_graphs_serve_the_whole(tmp_path):
    accuracy = digits.main(tmp_path, quick=True)
    assert accuracy[1797] > max(accuracy[100], 0.85)
