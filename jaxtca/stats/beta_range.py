"""The range of values that are accepted as betas."""

# A beta lies in [0, 1], but batch correction leaves some values outside. No correction approaches
# the width of the interval, so a value beyond these limits is on another scale or is a
# missing-value code, such as −1 or 2.
MIN_BETA = -0.9
MAX_BETA = 1.9
