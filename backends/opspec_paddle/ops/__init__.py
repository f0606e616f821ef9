"""Each op's stock call, corrections and translators. Every `Binding` in this folder is found.

Layers and functions, however they were imported, end in `paddle._C_ops`, so most translators are
keyed by a name in there. A key with a dot is a path from `paddle`.
"""
