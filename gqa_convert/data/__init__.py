"""Corpora, samples and the windows cut from them."""
