"""The default method is robust regression, unless that fails for the reference."""

import pandas as pd
import pytest

import jaxtca


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(("panel", "method"), [("ANOVA-3", "projection"), ("ANOVA-2", "robust")])
def test_projection_replaces_a_robust_fit_that_loses_a_cell_type(data, panel, method):
    inputs = data / "cortex/pfcdata.rda", f"brain-{panel}"
    fractions = jaxtca.estimate_fractions(*inputs)
    pd.testing.assert_frame_equal(fractions, jaxtca.estimate_fractions(*inputs, method=method))
    assert fractions.attrs["provenance"]["options"]["method"] == method
    assert (fractions.mean() > 0).all()
