"""Each op's stock call, corrections and translators. Every `Binding` in this folder is found."""
