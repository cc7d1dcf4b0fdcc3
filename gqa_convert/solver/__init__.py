"""Maths on one layer's attention. Nothing here knows a file, a family or a model class.

Shapes: H query heads, K source KV heads, G output KV heads, n = K/G heads in a group,
d the source's head width, w the target's, D hidden size, B windows, T tokens.
"""
