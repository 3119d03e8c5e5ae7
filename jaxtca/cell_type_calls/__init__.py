"""Calls of the cell types that have an effect, under a prior that is estimated from the hits.

`calls` is the entry point. It lists the `candidate_patterns` of the `support_prior`, computes their
`bayes_factors`, estimates the `pattern_prior` with the `gibbs_sampler`, pools the evidence of
`neighbors`, averages the `site_posterior`, and assigns `pattern_labels`. `findings` has the base
class of the results that contain calls.
"""
