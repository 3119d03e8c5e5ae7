"""Estimation of cell composition: from a reference panel, or without one by ReFACTor."""
