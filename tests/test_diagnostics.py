"""Redaction and saving of diagnostics depend on their typed parts, and not on their wording."""

import copy
import json
import pickle

import numpy as np
import pytest

import jaxtca
from jaxtca.diagnostics import Diagnostic, decode_diagnostic, encode_diagnostic
from jaxtca.messages import Parameter, SampleIds


def draw_diagnostic(seed):
    """Return a diagnostic with random wording, and IDs that contain quotes and separators."""
    rng = np.random.default_rng(seed)
    words = ["".join(rng.choice(list("ab :,'\"{}"), 12)) for _ in range(2)]
    ids = [f"ID{index}{rng.choice(list('\'",:'))}" for index in range(rng.integers(1, 9))]
    parts = words[0], SampleIds(ids), words[1], Parameter("scale", "m")
    return Diagnostic("example", *parts, item_count=len(ids)), words, ids


@pytest.mark.parametrize("seed", range(10))
def test_redaction_removes_only_the_ids(seed):
    diagnostic, words, ids = draw_diagnostic(seed)
    assert diagnostic.sample_ids == tuple(ids)
    assert repr(ids[0]) in diagnostic
    assert diagnostic.redact_sample_ids() == "".join(words) + "scale='m'"


@pytest.mark.parametrize("seed", range(10))
def test_copies_keep_text_and_parts(seed):
    diagnostic, _, ids = draw_diagnostic(seed)
    saved = decode_diagnostic(json.loads(json.dumps(encode_diagnostic(diagnostic))))
    for actual in (saved, copy.deepcopy(diagnostic), pickle.loads(pickle.dumps(diagnostic))):
        assert (actual, actual.code, actual.item_count) == (diagnostic, "example", len(ids))
        assert actual.redact_sample_ids() == diagnostic.redact_sample_ids()
        assert actual.parameter_names == ("scale",)


def test_plain_text_of_a_released_model_is_migrated():
    text = "Left out 1,007 samples without 'age': 'a', \"b'c\" and 1,005 more."
    diagnostic = decode_diagnostic(text)
    assert (diagnostic, diagnostic.sample_ids) == (text, ("a", "b'c"))
    assert diagnostic.redact_sample_ids() == "Left out 1,007 samples without 'age'."


@pytest.mark.parametrize("part", [SampleIds(["a"]), Parameter("scale")])
def test_a_typed_part_cannot_be_formatted_as_text(part):
    with pytest.raises(TypeError, match="separate part"):
        format(part)


def test_levels_of_a_redundant_covariate_are_not_shared():
    cohort = jaxtca.simulate(50, 60, 3)
    samples = cohort.samples.assign(donor="SECRET" + cohort.samples["plate"])
    model = jaxtca.fit(cohort.betas, cohort.fractions, samples, global_covariates="plate + donor")
    assert "SECRET" in "".join(model.notes)
    notes = jaxtca.associate(model, cohort.betas, "disease").attrs["notes"]
    assert "Dropped 2 columns" in "".join(notes)
    assert "SECRET" not in "".join(notes)
