"""Each op's stock call and corrections. Every `Binding` in this folder is found."""

from opspec.adapter_kit.bindings import Missing

TRANSLATORS = Missing("the recorder reads a jaxpr, in which no stock function is left to see")
