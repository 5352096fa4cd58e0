"""The published experiments, in their quick modes."""

import figure1
import hunt_derivatives
import journal
import max_rate
import numpy as np
import oversmoothing
import pytest
import sparse_gcn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32")]


def test_journal(tmp_path):
    slopes = journal.main(tmp_path, quick=True)
    assert slopes["mean aggregation", 1] == pytest.approx(-0.5, abs=0.15)
    assert slopes["max aggregation", 1] == pytest.approx(-1, abs=0.15)  # In d = 1, the gap to the end of the interval.
    assert (tmp_path / "journal.png").exists()


def test_sparser_graphs_are_further_from_the_limit(tmp_path):
    dense, sparser, sparsest = sparse_gcn.main(tmp_path, quick=True).values()
    assert (dense < sparser).all() and (sparser < sparsest).all()


def test_figure1_in_one_dimension(tmp_path):
    signed, positive = figure1.main(tmp_path, quick=True).values()
    assert signed == pytest.approx(-1, abs=0.2)  # The gap to the end of the interval.
    assert positive < -1.4  # The square of the largest gap between nodes, (ln n / n)².


def test_local_slopes_in_one_dimension(tmp_path):
    _, slope, error = max_rate.main(tmp_path, quick=True)["random", 1]
    assert slope == pytest.approx(-1, abs=3 * error[0])


def test_oversmoothing_meets_its_closed_form(tmp_path):
    for result in oversmoothing.main(tmp_path, quick=True).values():
        np.testing.assert_allclose(result.limit, result.closed_form, atol=1e-3)
        small, large = (np.abs(values.mean(0) - result.limit).max() for values in result.graphs.values())
        assert large < small


def test_a_classifier_tends_to_its_constant(tmp_path):
    pytest.importorskip("torch_geometric")
    import constant_classifier

    (result,) = constant_classifier.main(tmp_path, quick=True).values()
    assert 10 * result.error < result.distances[1] < result.distances[0] / 2


@pytest.mark.usefixtures("quick_compilation")
def test_random_derivatives_are_right_or_refused():
    counts = hunt_derivatives.main(seed=0, count=8)
    assert counts["right"] >= 4 and counts["right"] + counts["refused"] == 8  # The four on graphs may not be refused.
